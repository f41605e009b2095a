"""A user's own Celery app, which shares the Redis and knows nothing of Chordal."""

import os

from celery import Celery

url = os.environ["CHORDAL_REDIS_URL"]
app = Celery("theirs", broker=url, backend=url)
app.conf.update(task_default_queue="theirs", result_expires=600, worker_enable_remote_control=False)


@app.task(name="same")
def same(value):
    return value
