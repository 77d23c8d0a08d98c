class IndexReads < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def change
    add_index :posts, :reads, algorithm: :concurrently
  end
end
