# FSDP's collectives in one compiled graph, bucketed and overlapped.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/layouts/graph.yaml --data_path train.jsonl
expert_degree: 4
fsdp_mode: graph
enable_overlap: true
inspect_graph: true
packing: true
