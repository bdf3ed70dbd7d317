#!/usr/bin/env bash
# The whole loop on one machine: MinIO, policy_trainer.py on two ranks, and vLLM on two ranks.
# Usage: policy_loop.sh MODEL STEPS [ARGUMENT_OF_VLLM...]
set -euo pipefail

model=$1 steps=$2 store=127.0.0.1:${STORE_PORT:-9000} port=${SERVER_PORT:-8000}
data=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$data"' EXIT

# All stays on loopback, and nothing reports its usage.
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo AWS_EC2_METADATA_DISABLED=true
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export AWS_ENDPOINT_URL=http://$store AWS_REGION=us-east-1
export AWS_ACCESS_KEY_ID=example AWS_SECRET_ACCESS_KEY=$RANDOM-$RANDOM-example-$RANDOM
unset AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3

mkdir "$data/runs" # MinIO takes it for a bucket.
MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY MINIO_UPDATE=off \
  MINIO_BROWSER=off minio server --quiet --address "$store" "$data" &
until curl --silent --fail "http://$store/minio/health/cluster"; do sleep 0.2; done

python -m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
  "$(dirname "$0")/policy_trainer.py" "$model" s3://runs "http://127.0.0.1:$port" --steps "$steps" &
trainer=$!

# The server starts from the first policy that the trainer has saved.
until torchcairn show s3://runs/policy &>/dev/null; do kill -0 $trainer && sleep 1 || exit; done
VLLM_SERVER_DEV_MODE=1 vllm serve s3://runs/policy --load-format torchcairn \
  --weight-transfer-config '{"backend": "torchcairn"}' \
  --tensor-parallel-size 2 --host 127.0.0.1 --port "$port" "${@:3}" &

wait $trainer
