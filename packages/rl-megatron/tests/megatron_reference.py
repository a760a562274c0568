"""The update written out with `transformers` and autograd, one sample at a time.

It shares no code with the packages.
"""

import copy
import random
import statistics

import torch
from transformers import AutoModelForCausalLM


class Reference:
    def __init__(self, config):
        self.config, self.algorithm = config, config.algorithm
        self.policy = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
        self.frozen = AutoModelForCausalLM.from_pretrained(
            config.reference_model or config.model, dtype=torch.float32
        )
        self.critic = torch.nn.Module()
        self.critic.model = copy.deepcopy(self.policy.model)
        self.critic.value_head = torch.nn.Module()
        head = self.critic.value_head
        head.weight = torch.nn.Parameter(torch.zeros(self.policy.config.hidden_size))
        head.bias = torch.nn.Parameter(torch.zeros(1))
        for model in (self.policy.model, self.critic.model):
            model.embed_tokens.padding_idx = None  # the pad id is a real token, and trains
        settings = config.optimizer
        self.optimizers = {
            self.policy: self._adam(self.policy, settings.lr),
            self.critic: self._adam(self.critic, settings.critic_lr),
        }
        self.gradients, self.step = {}, 0

    def _adam(self, model, lr):
        settings = self.config.optimizer
        groups = [
            {"params": [p for p in model.parameters() if p.dim() in dims], "weight_decay": decay}
            for dims, decay in (((2, 3), settings.weight_decay), ((1,), 0))
        ]
        adam = torch.optim.AdamW(groups, lr=lr, betas=settings.betas, eps=settings.eps)
        warmup = max(1, settings.warmup_steps)
        return adam, torch.optim.lr_scheduler.LambdaLR(adam, lambda n: min(1, (n + 1) / warmup))

    def score(self, model, sample):
        """The log-probability and entropy at each trained token."""
        tokens, count = torch.tensor(sample.tokens), sample.response_length
        logits = model(tokens[None]).logits[0, -count - 1 : -1] / self.config.temperature
        logits = logits[:, : sample.rollout_vocab_size]
        entropy = (
            torch.distributions.Categorical(logits=logits).entropy() if count else logits[:, 0]
        )
        targets = tokens[len(tokens) - count :]
        if (offsets := sample.rollout_top_p_token_offsets) is not None:
            kept = torch.zeros_like(logits, dtype=torch.bool)
            for row, target in enumerate(targets):
                kept[row, [*sample.rollout_top_p_token_ids[offsets[row] : offsets[row + 1]]]] = True
                kept[row, target] = True
            logits = logits.masked_fill(~kept, -torch.inf)
        log_probs = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        return log_probs[mask_of(sample)], entropy[mask_of(sample)]

    def values(self, sample):
        hidden = self.critic.model(torch.tensor([sample.tokens])).last_hidden_state[0]
        values = hidden @ self.critic.value_head.weight + self.critic.value_head.bias
        return values[-sample.response_length - 1 : -1][mask_of(sample)]

    def advantages(self, samples, values):
        kind, results, returns = self.algorithm.advantage, [], []
        rewards = {
            key: statistics.mean(samples[i].reward for i in members)
            for key, members in partition(samples, range(len(samples)), "rollout").items()
        }
        for index, sample in enumerate(samples):
            group = [
                i for i, other in enumerate(samples) if other.group_index == sample.group_index
            ]
            peers = [rewards[key] for key in partition(samples, group, "rollout")]
            reward = rewards[unit_of(samples, index, "rollout")]
            if kind in ("normalized", "centered", "leave_one_out") and len(peers) == 1:
                reward = 0.0
            elif kind == "normalized":
                reward = (reward - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6)
            elif kind == "centered":
                reward -= statistics.mean(peers)
            elif kind == "leave_one_out":
                reward -= (sum(peers) - reward) / (len(peers) - 1)
            gamma, lam = self.algorithm.gamma, self.algorithm.gae_lambda if kind == "gae" else 1
            own, running = values[index], 0.0
            result = torch.zeros_like(own)
            for at in reversed(range(len(own))):
                ahead = reward if at == len(own) - 1 else gamma * own[at + 1]
                result[at] = running = ahead - own[at] + gamma * lam * running
            results.append(result)
            returns.append(result + own)
        if self.algorithm.whiten:
            every = torch.cat(results)
            results = [(x - every.mean()) / (every.var() + 1e-8).sqrt() for x in results]
        return results, returns

    def average(self, samples, losses):
        kind = self.algorithm.average
        units = partition(samples, losses, kind)
        joined = [torch.cat([losses[index] for index in members]) for members in units.values()]
        length = self.algorithm.constant_length if kind == "constant" else None
        return sum(x.sum() / (length or max(1, len(x))) for x in joined) / len(joined)

    def token_losses(self, sample, old, frozen, advantages):
        algorithm = self.algorithm
        new, entropy = self.score(self.policy, sample)
        ratio = (new - old).mean().exp() if algorithm.loss == "gspo" else (new - old).exp()
        clamped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
        losses = -torch.min(ratio * advantages, clamped * advantages)
        if algorithm.loss == "cispo":
            losses = -clamped.detach() * advantages * new
        if algorithm.dual_clip:
            capped = torch.min(losses, -algorithm.dual_clip * advantages)
            losses = torch.where(advantages < 0, capped, losses)
        if algorithm.correction != "none":
            gap = old - torch.tensor(sample.rollout_log_probs)[mask_of(sample)]
            weight = (gap.sum() if algorithm.correction_level == "sequence" else gap).exp()
            bounded = weight.clamp(algorithm.correction_low, algorithm.correction_high)
            is_mask = algorithm.correction == "mask"
            losses = losses * (bounded * (bounded == weight) if is_mask else bounded)
        gap = new - frozen
        kl = {"k1": gap, "k2": gap**2 / 2, "k3": (-gap).exp() - 1 + gap}[algorithm.kl_estimator]
        return losses + algorithm.kl_coef * kl - algorithm.entropy_coef * entropy, entropy

    def optimize(self, name, model, loss):
        model.zero_grad()
        loss.backward()
        limit = self.config.optimizer.max_grad_norm or torch.inf
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        self.gradients[name] = {key: p.grad.clone() for key, p in model.named_parameters()}
        for stepper in self.optimizers[model]:
            stepper.step()
        return norm

    def mini_batches(self, samples):
        """Each epoch shuffles the rollouts again, and deals them out in turn."""
        rollouts = list(partition(samples, range(len(samples)), "rollout").values())
        generator, count = (
            random.Random(f"{self.config.seed}/{self.step}"),
            self.algorithm.mini_batches,
        )
        for _ in range(self.algorithm.epochs):
            generator.shuffle(rollouts)
            hands = [[] for _ in range(count)]
            for turn, members in enumerate(rollouts):
                hands[turn % count] += members
            yield from hands

    def update(self, samples):
        has_critic, reports = self.algorithm.advantage == "gae", []
        with torch.no_grad():
            old = [self.score(self.policy, sample)[0] for sample in samples]
            frozen = old
            if self.algorithm.kl_coef:
                frozen = [self.score(self.frozen, sample)[0] for sample in samples]
            values = [self.values(s) if has_critic else 0 * old[i] for i, s in enumerate(samples)]
            advantages, returns = self.advantages(samples, values)
        for indices in self.mini_batches(samples):
            found = {
                i: self.token_losses(samples[i], old[i], frozen[i], advantages[i]) for i in indices
            }
            loss = self.average(samples, {i: losses for i, (losses, _) in found.items()})
            report = {
                "loss": loss.item(),
                "grad_norm": self.optimize("policy", self.policy, loss),
                "entropy": torch.cat([entropy for _, entropy in found.values()]).mean().item(),
            }
            if has_critic:
                errors, clip = {}, self.algorithm.value_clip
                for i in indices:
                    new = self.values(samples[i])
                    near = values[i] + (new - values[i]).clamp(-clip, clip)
                    errors[i] = torch.max((new - returns[i]) ** 2, (near - returns[i]) ** 2) / 2
                loss = self.average(samples, errors)
                report["value_loss"] = loss.item()
                report["critic_grad_norm"] = self.optimize("critic", self.critic, loss)
            reports.append(report)
        self.step += 1
        return {key: statistics.mean(report[key] for report in reports) for key in reports[0]}

    def weights(self, name):
        return {key: p.detach() for key, p in getattr(self, name).named_parameters()}


def mask_of(sample):
    mask = [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask
    return torch.tensor(mask, dtype=torch.bool)


def unit_of(samples, index, kind):
    sample = samples[index]
    rollout = sample.rollout_id or index
    units = {"token": 0, "sample": index, "prompt": sample.group_index}
    return units.get(kind, rollout)


def partition(samples, indices, kind):
    units = {}
    for index in indices:
        units.setdefault(unit_of(samples, index, kind), []).append(index)
    return units
