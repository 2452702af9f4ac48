#!/bin/bash
# sbatch slurm.sh RUN_FOLDER --config paper-4b --config vllm
# For another number of nodes, give sbatch --nodes. Every node must see the run folder.
#SBATCH --job-name=melrl --nodes=2 --ntasks-per-node=8 --gpus-per-node=8
# A node's first task starts vLLM, which needs three processors for each GPU, and the node's memory.
#SBATCH --cpus-per-task=8 --mem=0
# Five minutes before its time is up, the run saves and stops.
#SBATCH --time=24:00:00 --signal=TERM@300 --requeue --open-mode=append

run=$1
shift
# Unbound, vLLM may use the processors of all tasks. NCCL would not notice that a rank has died, so srun ends the others.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=none --kill-on-bad-exit=1 \
    melrl fit "$@" --trainer.num_nodes="$SLURM_JOB_NUM_NODES" --trainer.devices="$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir="$run" --ckpt_path=last
status=$?

# srun kills the other ranks once the first has stopped, so its status does not tell a warning from a crash.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
if [ "$status" != 0 ] && [ $((end - $(date +%s))) -le 360 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
