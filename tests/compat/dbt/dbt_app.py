"""dbt's four materializations, each built, brought up to date and built anew."""

import os
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psycopg2
from dbt.cli.main import dbtRunner


def build(*options: str) -> None:
    with TemporaryDirectory() as scratch:
        result = dbtRunner().invoke(["--quiet", "run", "--target-path", scratch, "--log-path", scratch, *options])
    if not result.success:
        raise SystemExit(f"dbt has failed: {result.exception}")


def main() -> None:
    url = urlsplit(os.environ["DATABASE_URL"])
    login = {
        "HOST": url.hostname,
        "PORT": url.port,
        "USER": url.username,
        "PASSWORD": url.password,
        "DATABASE": url.path[1:],
    }
    os.environ.update({f"SHOPS_{name}": str(value) for name, value in login.items()})
    connection = psycopg2.connect(url.geturl())
    connection.autocommit = True
    cursor = connection.cursor()
    cursor.execute("CREATE TABLE sales (shop int, day int, cents int)")
    for day, options in enumerate([[], [], ["--full-refresh", "--exclude", "daily"], []]):
        cursor.execute("INSERT INTO sales SELECT g %% 11, %s + g %% 2, g %% 7 * g FROM generate_series(1, 90) g", [day])
        build(*options)
        for model in ["paid", "ranking", "daily", "totals"]:
            cursor.execute(f"SELECT count(*), md5(string_agg(own::text, '' ORDER BY own)) FROM {model} own")
            print(model, cursor.fetchall())


# dbt imports every module whose name starts like this one's.
if __name__ == "__main__":
    main()
