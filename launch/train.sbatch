#!/bin/bash
# sbatch launch/train.sbatch RECIPE OUTPUT [key=value ...]
# One task is one GPU and one rank. Shortly before the time limit the job saves, and goes back into the queue.
#SBATCH --job-name=linearard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append

recipe=$1 output=$2
srun --wait=120 --cpu-bind=none python launch/train.py "$recipe" "output=$output" "${@:3}"
status=$?

# --signal reaches only the ranks. scancel ends this script too, so a cancelled job never gets here.
if [ $status = 1 ] && linearard status "$output" --json | grep -q '"state": "stopped"'; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
