import sqlalchemy as sa
from alembic import op

revision = "second"
down_revision = "first"


def upgrade() -> None:
    op.create_table(
        "tasks",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("team_id", sa.Integer, sa.ForeignKey("teams.id"), nullable=False),
        sa.Column("project_id", sa.Integer, sa.ForeignKey("projects.id", ondelete="CASCADE"), nullable=False),
        sa.Column("state", sa.Enum("open", "done", name="state"), nullable=False),
        sa.Column("hours", sa.Integer, nullable=False),
    )
    op.alter_column("teams", "name", type_=sa.Text, nullable=False)
    op.add_column("projects", sa.Column("slug", sa.Text))
    op.execute("UPDATE projects SET slug = lower(replace(title, ' ', '-'))")
    op.alter_column("projects", "slug", nullable=False)
    op.create_unique_constraint("one_slug", "projects", ["team_id", "slug"])
    with op.get_context().autocommit_block():
        op.create_index("ix_tasks_hours", "tasks", ["hours"], postgresql_concurrently=True)


def downgrade() -> None:
    op.drop_table("tasks")
    op.execute("DROP TYPE state")
    op.drop_column("projects", "slug")
