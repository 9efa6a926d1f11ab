# ckptflow convert step-5000/ model/ --config job.yaml
# Any flag of `ckptflow convert` can stand here. This file also suits `ckptflow serve --config`.
dtype: bf16
max_shard_size: 5GB
check_finite: true
