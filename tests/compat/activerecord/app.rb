# Blogs: migrations up and down, associations, locking, batches and the schema dumper.
require "logger"
require "active_record"

ActiveRecord::Base.establish_connection(ENV.fetch("DATABASE_URL"))
ActiveRecord::Migration.verbose = false
connection = ActiveRecord::Base.connection
migrations = ActiveRecord::MigrationContext.new("migrate", *(connection.schema_migration if ActiveRecord.version < Gem::Version.new("7.1")))
migrations.migrate
migrations.rollback(2)
migrations.migrate

class Blog < ActiveRecord::Base
  has_many :posts, dependent: :destroy
  has_many :comments, through: :posts
end

class Post < ActiveRecord::Base
  belongs_to :blog, touch: true
  has_many :comments
end

class Comment < ActiveRecord::Base
  belongs_to :blog
  belongs_to :post, counter_cache: true
end

Blog.order(:name).each_with_index do |blog, at|
  Blog.transaction do
    3.times do |n|
      post = blog.posts.create!(title: "Post #{at}.#{n}", slug: "post-#{n}", reads: 10 * at + n)
      n.times { |k| post.comments.create!(blog: blog, body: "Comment #{k}") }
    end
  end
end

stamps = { created_at: Time.now, updated_at: Time.now }
p Post.upsert_all(Blog.ids.map { |id| { blog_id: id, slug: "post-0", reads: 500, **stamps } }, unique_by: %i[blog_id slug]).length
post = Post.find_by!(title: "Post 3.1")
stale = Post.find(post.id)
post.with_lock { post.update!(reads: 77) }
[-> { stale.update!(reads: 1) }, -> { post.dup.save! }, -> { Comment.create!(blog: post.blog, post_id: -1) }].each do |mistake|
  Post.transaction do
    Post.where(slug: "post-2").update_all("reads = reads + 1")
    Post.transaction(requires_new: true, &mistake)
  rescue ActiveRecord::ActiveRecordError => e
    p e.class
  end
end

p Post.includes(:blog, :comments).order(:title).offset(12).limit(4).map { |own| [own.blog.name, own.comments.map(&:body).sort] }
p Post.eager_load(:comments).where(comments: { body: "Comment 1" }).order(:title).limit(3).map(&:title)
p Blog.joins(:comments).group(:name).order(:name).count
p [Post.sum(:reads), Post.average(:reads), Post.distinct.count(:slug), Post.where.missing(:comments).count]
p Post.find_each(batch_size: 5).sum(&:comments_count)
p Post.where(reads: 0..20).in_batches(of: 4).update_all(reads: 21)
p Post.joins(:blog).where(blogs: { name: "Blog 2" }).order(:title).limit(2).delete_all
Blog.find_by!(name: "Blog 5").destroy!
p [Blog.count, Post.count, Comment.count]
connection.reset_pk_sequence!("posts")
Blog.find_each { |blog| blog.posts.find_or_create_by!(slug: "last") }
p Post.distinct.count(:id)
ActiveRecord::SchemaDumper.dump
