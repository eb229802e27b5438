# LoRA on GPT-OSS-120B, whose experts stay in MXFP4, on one GPU of 80 GB.
# It fits by an estimate and by a dry run on the simulated GPU, and has not run on a real one.
#   moe-parallel train --config examples/recipes/gpt_oss_120b_one_h100.yaml --data_path train.jsonl
model_name_or_path: openai/gpt-oss-120b
use_lora: all
lora_r: 8
lora_dtype: bfloat16
packing: true
max_seq_length: 2048
gradient_accumulation_steps: 8
learning_rate: 2e-4
save_steps: 200
save_total_limit: 2
