"""How our runs are marked in Prefect, for whoever follows them."""

TAG = "ckptflow"
EVENT_FLOW = "on-training-finished"

MACHINE, PID = "ckptflow.machine", "ckptflow.pid"  # by which to tell that a run has died
DEST, EXIT_CODE = "ckptflow.dest", "ckptflow.exit_code"  # how the run ended
CAUSE, REMEDY = "ckptflow.cause", "ckptflow.remedy"  # of a run that failed
CRASHES = "ckptflow.crashes"
WAITING_SINCE = "ckptflow.waiting_since"
