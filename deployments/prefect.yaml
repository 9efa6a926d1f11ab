# ckptflow's deployments. `ckptflow serve` reads this file, and puts in its own site and schedules.
# For a work pool, with ckptflow installed on its workers:
#   export CKPTFLOW_SOURCE_ROOT=/data/runs CKPTFLOW_DEST_ROOT=/data/models
#   prefect deploy --all --prefect-file deployments/prefect.yaml
name: ckptflow
pull: []  # the flows come from the installed package

definitions:
  site: &site
    source_root: "{{ $CKPTFLOW_SOURCE_ROOT }}"
    dest_root: "{{ $CKPTFLOW_DEST_ROOT }}"
    defaults:  # job options for every export
      check_finite: true
  pool: &pool
    name: ckptflow
    job_variables:
      env:
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"  # how soon a dead run is noticed
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: ckptflow
    entrypoint: ckptflow.flows.convert:convert
    tags: [ckptflow]
    work_pool: *pool

  - name: ckptflow
    entrypoint: ckptflow.flows.event:on_training_finished
    tags: [ckptflow]
    work_pool: *pool
    parameters:
      site: *site
    triggers:
      - type: event
        expect: [training.finished]
        parameters:
          payload:
            __prefect_kind: jinja
            template: "{{ event.payload | tojson }}"

  - name: ckptflow
    entrypoint: ckptflow.flows.sweep:sweep
    tags: [ckptflow]
    work_pool: *pool
    parameters:
      site: *site
    concurrency_limit: *one_at_a_time
    schedules:
      - interval: 900

  - name: ckptflow
    entrypoint: ckptflow.flows.audit:audit
    tags: [ckptflow]
    work_pool: *pool
    parameters:
      site: *site
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "0 3 * * 0"
        timezone: UTC
