#!/bin/bash
# Two nodes of 8 GPUs. Submit from a folder that every node sees:
#
#     sbatch scripts/slurm.sh recipe=papo_qwen_vl_7b output_dir=runs/papo-7b
#
# Ten minutes before the time limit the run saves and exits, and the job is queued again. The same command resumes.
#SBATCH --job-name=swiftrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# One task a node: each starts a process for every GPU, and finds the other nodes through SLURM.
srun --kill-on-bad-exit=1 swiftrl train "$@"
status=$?

if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
