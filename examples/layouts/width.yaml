# Few large experts, under expert tensor parallelism, so that the load is even whatever the routing.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/layouts/width.yaml --data_path train.jsonl
model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
expert_degree: 4
use_tp_sharding: true
use_lora: all
packing: true
