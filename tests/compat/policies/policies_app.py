"""A tracker whose queries never name their tenant: row-level security keeps them to it."""

import os
from typing import Any

import psycopg

SCHEMA = """
    DROP ROLE IF EXISTS tracker;
    CREATE ROLE tracker;
    CREATE FUNCTION own_org() RETURNS int LANGUAGE sql STABLE RETURN current_setting('app.org')::int;
    CREATE TABLE members (org int DEFAULT own_org(), name text, PRIMARY KEY (org, name));
    CREATE TABLE projects (org int DEFAULT own_org(), id serial PRIMARY KEY, title text, UNIQUE (org, id));
    CREATE TABLE tasks (org int DEFAULT own_org(), id serial PRIMARY KEY, project int, title text,
        done bool DEFAULT false, FOREIGN KEY (org, project) REFERENCES projects (org, id) ON DELETE CASCADE);
    CREATE POLICY own ON members USING (org = own_org());
    CREATE POLICY own ON projects USING (org = own_org()
        AND EXISTS (SELECT FROM members m WHERE m.org = projects.org AND m.name = current_setting('app.member')));
    CREATE POLICY own ON tasks USING (org = own_org());
    ALTER TABLE members ENABLE ROW LEVEL SECURITY;
    ALTER TABLE projects ENABLE ROW LEVEL SECURITY;
    ALTER TABLE tasks ENABLE ROW LEVEL SECURITY;
    GRANT USAGE ON SCHEMA public TO tracker;
    GRANT ALL ON ALL TABLES IN SCHEMA public TO tracker;
    GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO tracker"""
connection = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
is_keyway = connection.execute("SELECT to_regclass('keyway.tables') IS NOT NULL").fetchall() == [(True,)]


def ask(sql: str, *values: object) -> list[Any]:
    """Fails if Keyway would send it to several machines."""
    if is_keyway:
        route = psycopg.ClientCursor(connection).execute(f"EXPLAIN (ROUTE) {sql}", values).fetchall()
        assert len(route) == 1 and route[0][1] == 1, (sql, route)
    cursor = connection.execute(sql, values)
    return cursor.fetchall() if cursor.description else [cursor.rowcount]


def work(org: int, member: str) -> None:
    connection.execute("SET LOCAL ROLE tracker")
    connection.execute("SELECT set_config('app.org', %s, true), set_config('app.member', %s, true)", [str(org), member])
    if member == "ann":
        ask("INSERT INTO members (name) VALUES (%s)", member)
        for title in ["roof", "garden"]:
            [(project,)] = ask("INSERT INTO projects (title) VALUES (%s) RETURNING id", title)
            for number in range(org % 4 + 1):
                ask("INSERT INTO tasks (project, title) VALUES (%s, %s)", project, f"{title} {number}")
        print(ask("UPDATE tasks SET done = true WHERE project = %s AND title LIKE %s", project, "% 0"))
    print(ask("SELECT p.title, count(*) FROM projects p JOIN tasks ON project = p.id GROUP BY 1 ORDER BY 1"))
    print(ask("DELETE FROM projects WHERE title = 'roof'"), ask("SELECT title FROM tasks ORDER BY id DESC LIMIT 3"))


connection.execute(SCHEMA)
for name in ["ann", "stranger"]:
    for tenant in range(1, 13):
        with connection.transaction():
            work(tenant, name)
print(connection.execute("SELECT org, count(*) FROM tasks GROUP BY 1 ORDER BY 1").fetchall())
