class CreateBlogs < ActiveRecord::Migration[6.1]
  def change
    create_table :blogs do |t|
      t.string :name, null: false
      t.timestamps
    end
    create_table :posts do |t|
      t.references :blog, null: false, foreign_key: true
      t.string :title
      t.integer :views, default: 0
      t.timestamps
    end
    up_only do
      execute "INSERT INTO blogs (name, created_at, updated_at) SELECT 'Blog ' || n, now(), now() FROM generate_series(0, 7) n"
      execute "INSERT INTO posts (blog_id, title, created_at, updated_at) SELECT id, 'About ' || name, now(), now() FROM blogs"
    end
  end
end
