"""A task queue with four workers: priorities, locks, retries, periodic tasks, cancelling and clean-up."""

import asyncio
import logging
import os
from collections import Counter
from typing import Any

import procrastinate
from procrastinate import exceptions

logging.disable(logging.ERROR)
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=os.environ["DATABASE_URL"], max_size=8))
runs: Counter[int] = Counter()
turns: dict[str, list[int]] = {}
held: set[str] = set()


@app.task(name="work", queue="work", retry=2)
async def work(number: int, account: str | None = None) -> None:
    runs[number] += 1
    if account:
        if account in held:
            raise SystemExit(f"two jobs hold lock {account}")
        held.add(account)
        await asyncio.sleep(0.01)
        held.remove(account)
        turns.setdefault(account, []).append(number)
    elif number % 10 == 0 or (number % 7 == 0 and runs[number] == 1):
        raise ValueError(number)


async def defer_jobs() -> None:
    await work.batch_defer_async(*({"number": number} for number in range(1, 41)))
    for number in range(41, 61):
        account = f"account {number % 3}"
        await work.configure(lock=account, priority=number % 2).defer_async(number=number, account=account)
    for number in range(61, 69):
        try:
            await work.configure(queueing_lock="once").defer_async(number=number)
        except exceptions.AlreadyEnqueued:
            print("already enqueued", number)
    for number, deletes in [(70, False), (71, True)]:
        job = await work.configure(schedule_in={"hours": 1}).defer_async(number=number)
        print("cancelled", await app.job_manager.cancel_job_by_id_async(job, delete_job=deletes))
    for tick in [60, 60, 120, 180, 180, 240, 300, 360]:
        for name in "abcdef":
            periodic = work.configure().make_new_job(timestamp=tick)
            periodic = periodic.evolve(queue="later")
            job = await app.job_manager.defer_periodic_job(job=periodic, periodic_id=name, defer_timestamp=tick)
            print("periodic", name, tick, job is not None)


async def show(sql: str) -> None:
    rows: list[dict[str, Any]] = await app.connector.execute_query_all_async(sql)
    print(*rows, sep="\n")


async def main() -> None:
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await defer_jobs()
        while await app.job_manager.list_jobs_async(queue="work", status="todo"):
            options = {"queues": ["work"], "wait": False, "install_signal_handlers": False}
            await asyncio.gather(*(app.run_worker_async(name=f"worker {at}", **options) for at in range(4)))
        print(sorted(runs.items()), sorted(turns.items()))
        print(*await app.job_manager.list_queues_async(), *await app.job_manager.list_tasks_async(), sep="\n")
        print(sorted(lock["name"] for lock in await app.job_manager.list_locks_async()))
        print(await app.job_manager.get_stalled_jobs())
        await show("SELECT type::text, count(*) FROM procrastinate_events GROUP BY 1 ORDER BY 1")
        await app.job_manager.delete_old_jobs(nb_hours=0, queue="work")
        await show("SELECT status::text, count(*), sum(attempts) FROM procrastinate_jobs GROUP BY 1 ORDER BY 1")
        await show("SELECT count(*), min(defer_timestamp) FROM procrastinate_periodic_defers")


asyncio.run(main())
