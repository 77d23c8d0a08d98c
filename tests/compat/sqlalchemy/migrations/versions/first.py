import sqlalchemy as sa
from alembic import op

revision = "first"
down_revision = None


def upgrade() -> None:
    teams = op.create_table("teams", sa.Column("id", sa.Integer, primary_key=True), sa.Column("name", sa.String(50)))
    op.create_table(
        "projects",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("team_id", sa.Integer, sa.ForeignKey("teams.id"), nullable=False),
        sa.Column("title", sa.String(50), nullable=False),
    )
    op.bulk_insert(teams, [{"name": f"Team {n}"} for n in range(10)])
    op.execute("INSERT INTO projects (team_id, title) SELECT id, 'Inbox of ' || name FROM teams")
