"""`moe-parallel generate`: answer prompts, a file of data or a chat, with no server."""

import torch

from moe_parallel.answers.generate import Generator
from moe_parallel.cli.args import Parsed
from moe_parallel.data.encoding import chat_template_of
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.devices import apply_tf32
from moe_parallel.errors import UsageError
from moe_parallel.inference.answer_file import check_output_file
from moe_parallel.inference.generate import chat, print_answers, questions_of_prompts, write_answers
from moe_parallel.inference.inputs import Inputs, sampling_of
from moe_parallel.inference.subject import find_subject
from moe_parallel.options.commands import GenerateCommand
from moe_parallel.options.parallel import inference_config
from moe_parallel.train.launch.same_run import agree_on_options


def run(parsed: Parsed[GenerateCommand], device: torch.device) -> None:
    command = agree_on_options(parsed.options)
    options, output_file = command.run, command.answers.output_file
    check_output_file(output_file, options.data)
    subject = find_subject(command.subject, options.model, options.lora, options.layout.expert_degree)
    inputs = Inputs.of(subject, options.data)
    if inputs.tokenizer is None:
        raise UsageError(f"{subject.tokenizer} has no tokenizer to read a prompt with. Add one to its folder.")
    reader, questions = inputs.question_reader(options.data, command.answers.system_prompt), []
    if command.chat:
        with raise_on_all_ranks():
            chat_template_of(inputs.tokenizer, inputs.now)
    elif command.prompt:
        questions = questions_of_prompts(reader, command.prompt, command.use_chat_template)
    else:
        questions = reader.read_data_path()

    apply_tf32(options.kernels.tf32, device)
    model = inputs.load(subject, any(each.prompt.images for each in questions), inference_config(options), device)
    sampling = sampling_of(command.answers, options.data, options.batches)
    generator = Generator(model, inputs.tokenizer, inputs.images, sampling)
    if command.chat:
        chat(generator, reader)
    elif command.prompt and not output_file:
        print_answers(generator, questions)
    else:
        write_answers(generator, questions, output_file)
