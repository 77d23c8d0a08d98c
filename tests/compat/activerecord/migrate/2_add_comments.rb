class AddComments < ActiveRecord::Migration[6.1]
  def change
    create_table :comments do |t|
      t.references :blog, null: false, foreign_key: true
      t.references :post, null: false, foreign_key: { on_delete: :cascade }
      t.text :body
    end
    add_column :posts, :slug, :string
    add_column :posts, :comments_count, :integer, default: 0, null: false
    add_column :posts, :lock_version, :integer, default: 0
    up_only { execute "UPDATE posts SET slug = lower(title)" }
    change_column_null :posts, :slug, false
    rename_column :posts, :views, :reads
    add_index :posts, %i[blog_id slug], unique: true
  end
end
