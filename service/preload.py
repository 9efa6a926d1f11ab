"""What every run under `serve` needs, done once in the process that they are forked from."""

from ckptflow.service.servers import importing

with importing():
    import ckptflow.flows.audit
    import ckptflow.flows.event
    import ckptflow.flows.sweep
    import ckptflow.service.run_process  # noqa: F401
