#!/usr/bin/env bash
# A run under Slurm that goes on after pre-emption and past the time limit:
#   sbatch --nodes 2 scripts/train.sbatch --recipe qwen3-8b-2-machines --data prompts.jsonl
# Arguments go to `asyncdflash run`. Submit it from an environment that has asyncdflash.
#SBATCH --job-name asyncdflash
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --time 4:00:00
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@180
set -uo pipefail

# Slurm itself queues a pre-empted job again. Near the time limit it only warns, with USR1.
out_of_time=
trap 'out_of_time=1; scancel --signal TERM "$SLURM_JOB_ID"' USR1
trap : TERM

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# After a signal, torchrun gives its processes this long to save. Older ones give 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 1 --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
  -m asyncdflash run "$@" &
run=$!

# A signal ends a wait, and the run has yet to save.
while wait "$run"; status=$?; kill -0 "$run" 2>/dev/null; do :; done
if [[ -n $out_of_time ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
