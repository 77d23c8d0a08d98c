"""A task tracker: Alembic's migrations and its comparison with the models, then the ORM."""

import os

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, joinedload, mapped_column, relationship, selectinload


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Team(Base):
    __tablename__ = "teams"
    name: Mapped[str] = mapped_column(sa.Text)


class Project(Base):
    __tablename__ = "projects"
    __table_args__ = (sa.UniqueConstraint("team_id", "slug", name="one_slug"),)
    team_id: Mapped[int] = mapped_column(sa.ForeignKey("teams.id"))
    title: Mapped[str] = mapped_column(sa.String(50))
    slug: Mapped[str] = mapped_column(sa.Text)
    team: Mapped[Team] = relationship()
    tasks: Mapped[list["Task"]] = relationship(order_by="Task.hours", cascade="all, delete", passive_deletes=True)


class Task(Base):
    __tablename__ = "tasks"
    team_id: Mapped[int] = mapped_column(sa.ForeignKey("teams.id"))
    project_id: Mapped[int] = mapped_column(sa.ForeignKey("projects.id", ondelete="CASCADE"))
    state: Mapped[str] = mapped_column(sa.Enum("open", "done", name="state"), default="open")
    hours: Mapped[int] = mapped_column(index=True)


def write(session: Session) -> None:
    teams = session.scalars(sa.select(Team).order_by(Team.name)).all()
    for at, team in enumerate(teams):
        for n in range(3):
            tasks = [Task(team_id=team.id, hours=100 * at + 10 * n + k) for k in range(n + 2)]
            session.add(Project(team=team, title=f"Plan {at}.{n}", slug=f"plan-{n}", tasks=tasks))
    session.commit()
    upsert = insert(Project).values([{"team_id": team.id, "title": "Again", "slug": "plan-0"} for team in teams[:4]])
    upsert = upsert.on_conflict_do_update(constraint="one_slug", set_={"title": Project.title + upsert.excluded.title})
    print(sorted(session.scalars(upsert.returning(Project.title))))
    for task in session.scalars(sa.select(Task).where(Task.hours % 3 == 0).with_for_update()):
        task.state = "done"
    try:
        with session.begin_nested():
            session.add_all(Project(team=team, title="Twice", slug="plan-1") for team in teams)
    except sa.exc.IntegrityError as error:
        print(type(error.orig).__name__)
    session.delete(session.scalars(sa.select(Project).filter_by(title="Plan 5.1")).one())
    session.commit()


def read(session: Session) -> None:
    for load in (selectinload, joinedload):
        session.expunge_all()
        page = sa.select(Project).options(load(Project.tasks), load(Project.team)).order_by(Project.title)
        projects = session.scalars(page.offset(18).limit(8)).unique()
        print([(p.team.name, p.title, [task.hours for task in p.tasks]) for p in projects])
    hours = sa.func.sum(Task.hours)
    report = (
        sa.select(Team.name, Task.state, hours)
        .join_from(Team, Project)
        .join(Project.tasks)
        .group_by(Team.name, Task.state)
    )
    print(session.execute(report.having(hours > 2000).order_by(hours.desc())).all())
    print(session.scalar(sa.select(sa.func.count()).where(Project.tasks.any(Task.state == "done"))))
    streamed = session.scalars(sa.select(Task.hours).order_by(Task.hours).execution_options(yield_per=16))
    print([sum(part) for part in streamed.partitions()])


engine = sa.create_engine(os.environ["DATABASE_URL"].replace("postgres://", "postgresql+psycopg://"))
config = Config(attributes={"engine": engine, "metadata": Base.metadata})
config.set_main_option("script_location", "migrations")
command.upgrade(config, "head")
command.downgrade(config, "first")
command.upgrade(config, "head")
command.check(config)
with Session(engine) as opened:
    write(opened)
    read(opened)
inspector = sa.inspect(engine)
print(inspector.get_schema_names(), sorted(inspector.get_table_names()), inspector.get_foreign_keys("tasks"))
