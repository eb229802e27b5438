"""TRL's GRPO, with a sharded reference and with router replay."""

import json
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from trl import GRPOTrainer, SyncRefModelCallback
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError
from moe_parallel.integrations.fused_head import use_token_logprobs
from moe_parallel.integrations.reference import build_reference
from moe_parallel.integrations.settings import hiding_settings
from moe_parallel.integrations.trainer import MoETrainerMixin
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.wrappers import unwrap
from moe_parallel.routing.choices import read_choices
from moe_parallel.routing.record import record_routing
from moe_parallel.routing.replay import replaying

Tokens = tuple[int, ...]


class MoEGRPOTrainer(MoETrainerMixin, GRPOTrainer):
    """`trl.GRPOTrainer` for a sharded model.

    It takes the arguments of `GRPOTrainer` and those of `MoETrainerMixin`, such as `layout`. The reference model is
    sharded too.

    Args:
        replay_routing: Train each token on the experts that it was routed to when it was sampled. The metric
            `routing/differed` logs the fraction of those choices that the routers would not make now. A vLLM server
            must run with `--enable-return-routed-experts`, and a `rollout_func` must return `routed_experts`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        replay_routing: bool = False,
        **kwargs: Any,
    ) -> None:
        if args is None:
            raise UsageError("This trainer needs its args. Pass a GRPOConfig as args.")
        if replay_routing and args.use_vllm and args.vllm_mode != "server" and not kwargs.get("rollout_func"):
            raise UsageError(
                "replay_routing is set, but the vLLM that TRL starts itself keeps no record of the routing. Use "
                'vllm_mode="server".'
            )
        self.replays_routing = replay_routing
        self._sampled: list[tuple[Tokens, Any]] = []  # each sequence of a generation, and its choices
        self._has_images = False  # in this rank's part of a generation
        self._choices: list[Tensor] = []  # of the examples that are being scored
        # TRL would load a reference whole on every rank.
        with hiding_settings(self, args, {"beta": 0.0, "sync_ref_model": False}):
            super().__init__(model, reward_funcs, args, *others, **kwargs)
        self.beta = args.beta
        if self.beta and is_adapted(self.model):
            self._keep_adapter_as_reference()
        if self.beta and not is_adapted(self.model):
            self._add_reference()
        elif args.sync_ref_model:
            raise UsageError(
                "sync_ref_model needs a separate reference model. Set beta above 0, and pass no peft_config."
            )
        if not (args.entropy_coef or args.use_adaptive_entropy):  # which need the entropy's gradient
            use_token_logprobs(self, self.temperature)
        if replay_routing and args.use_vllm and args.vllm_mode == "server" and get_rank() == 0:
            self.vllm_generation.vllm_client.session.hooks["response"].append(self._note_response)

    def _add_reference(self) -> None:
        self.ref_model = self._frozen = build_reference(self.model)
        self._shard_frozen_models()
        if self.args.disable_dropout:
            disable_dropout_in_model(self.ref_model)
        add_fused_lm_head(self.ref_model, temperature=self.temperature)
        self.ref_model = self.accelerator.prepare_model(self.ref_model, evaluation_mode=True)
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(ref_model=self.ref_model, accelerator=self.accelerator))

    def _note_response(self, response: Any, **settings: Any) -> None:
        """Record the tokens and the `routed_experts` in a vLLM server's response. TRL's client drops unknown fields."""
        if response.ok and response.url.endswith(("/v1/completions", "/inference/v1/generate")):
            asked = json.loads(response.request.body)
            for choice in response.json()["choices"]:
                prompt = choice.get("prompt_token_ids") or asked["token_ids"]
                self._sampled.append(((*prompt, *choice["token_ids"]), choice.get("routed_experts")))

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_images |= any(images or ())
        if not self.replays_routing or self.use_vllm:
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        with record_routing(self.model) as recording:
            result = super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        for prompt, completion, choices in zip(prompt_ids, result[0], recording.choices, strict=True):
            self._sampled.append(((*prompt, *completion), choices[: len(prompt) + len(completion) - 1]))
        return result

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        self._sampled, self._has_images = [], False
        result = super()._generate(*args, **kwargs)
        if self.replays_routing:
            prompts, completions, *others = result
            extra_fields = next(each for each in others if isinstance(each, dict))
            sequences = [(*prompt, *completion) for prompt, completion in zip(prompts, completions, strict=True)]
            self._choices = self._choices_of(sequences, extra_fields.pop("routed_experts", None))
        return result

    def _choices_of(self, sequences: list[Tokens], of_rollouts: Any) -> list[Tensor]:
        sampled = gather_objects(self._sampled)[0] if self.use_vllm and not self.rollout_func else self._sampled
        with raise_on_all_ranks():
            if self.rollout_func:
                choices = of_rollouts or []
            elif not (self.use_vllm or self.tools):
                choices = [own for _, own in sampled]
            elif self._has_images:
                raise UsageError(
                    "With vLLM or tools, replay_routing identifies a sample by its tokens, and tokens do not tell "
                    "images apart. Generate without vLLM and tools, or return routed_experts from a rollout_func."
                )
            else:
                choices = [_of_longest_start(sampled, each) for each in sequences]
            if len(choices) != len(sequences) or any(each is None for each in choices):
                raise UsageError(
                    "replay_routing is set, and a completion came with no routed_experts. Start vLLM with "
                    "--enable-return-routed-experts, or return them from the rollout_func."
                )
            checked = read_choices(unwrap(self.model), choices)
            for own, sequence in zip(checked, sequences, strict=True):
                if self.rollout_func and len(sequence) - len(own) not in (0, 1):
                    raise UsageError(
                        f"The rollout_func gave routed_experts of {len(own)} tokens for a prompt and a completion of "
                        f"{len(sequence)}. Return the experts of both the prompt and the completion. The last token's "
                        "may be left out."
                    )
        return checked

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        """Add any replayed routing choices to the batch, so that TRL shuffles and splits them with the rest of it."""
        batch = super()._generate_and_score_completions(*args, **kwargs)
        return batch | {"routed_experts": self._choices} if self.replays_routing else batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        self._choices = inputs.get("routed_experts", [])
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Score the tokens, with the sampler's routing if it is replayed. The reference chooses its own experts."""
        is_reference = model is self.ref_model or (self._adapter_reference and self._adapter_reference.is_in_use)
        if not self.replays_routing or is_reference or _has_adapters_off(model):
            return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)
        with replaying(model, self._choices) as replay:
            result = super()._get_per_token_logps_and_entropies(model, *args, **kwargs)
        dist.all_reduce(replay.counts)
        self._metrics["train" if self.model.training else "eval"]["routing/differed"].append(replay.differed)
        return result


def _has_adapters_off(model: Any) -> bool:
    return any(isinstance(module, BaseTunerLayer) and module.disable_adapters for module in model.modules())


def _of_longest_start(sampled: Iterable[tuple[Tokens, Any]], sequence: Tokens) -> Any:
    """Return the routing choices of the sample that covers the longest prefix of `sequence`, or None if none fits.

    With tools, a sequence is sampled in turns, each of which includes all earlier turns. The end of the sequence may be
    truncated afterwards.
    """
    fitting = [(tokens, choices) for tokens, choices in sampled if tokens[: len(sequence)] == sequence[: len(tokens)]]
    return max(fitting, key=lambda pair: min(len(pair[0]), len(sequence)), default=((), None))[1]
