# LoRA on GPT-OSS-20B, whose experts stay in MXFP4, on one GPU of 24 GB. For one of 12 GB, add --offload experts, which
# takes 10 GiB of host memory.
# It fits by an estimate and by a dry run on the simulated GPU, and has not run on a real one.
#   moe-parallel train --config examples/recipes/gpt_oss_20b_24gb.yaml --data_path train.jsonl
model_name_or_path: openai/gpt-oss-20b
use_lora: all
lora_r: 8
lora_dtype: bfloat16
packing: true
max_seq_length: 2048
gradient_accumulation_steps: 8
learning_rate: 2e-4
save_steps: 200
save_total_limit: 2
