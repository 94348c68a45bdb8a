"""Each worker stands for itself, and the master never does. The same with or without --preload."""

graceful_timeout = 30  # longer than the coordinator's drain


def post_worker_init(worker):
    from wsgi_app import co

    worker.coordinator = co
    co.start()


def worker_exit(server, worker):
    # gunicorn also calls this in the master, for a worker that is already gone.
    if co := getattr(worker, "coordinator", None):
        co.stop()
