"""FastAPI under several workers. All of them serve requests, and one runs the task.

export COORDINATOR_URL=sqlite:///store.db DATABASE_URL=sqlite:///app.db
uvicorn --app-dir examples/frameworks fastapi_app:app --workers 4
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI
from sqlalchemy import text

from coordinator.aio import Coordinator, Run
from coordinator.fences import SqlFence

database = SqlFence(os.environ["DATABASE_URL"])
co = Coordinator(os.environ["COORDINATOR_URL"])
jobs = co.election("jobs", fences=[database])


@jobs.task(every="1s")
async def tick(run: Run) -> None:
    async with database.transaction(run) as tx:
        await tx.execute(text("CREATE TABLE IF NOT EXISTS ticks (slot BIGINT, worker INTEGER)"))
        row = {"slot": int(run.scheduled_at.timestamp()), "worker": os.getpid()}
        await tx.execute(text("INSERT INTO ticks VALUES (:slot, :worker)"), row)


@asynccontextmanager
async def lifespan(_: FastAPI):
    async with co:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def who() -> dict[str, object]:
    return {"worker": os.getpid(), "leads": jobs.is_leader}
