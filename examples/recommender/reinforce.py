"""Teaches a recommender to show items that earn more, by policy gradients on distinct rollouts."""

import torch
from model import HISTORY, train
from shop import Shop

from hornbeam.engine import Engine, Params, to_tensors

PROMPTS, ROLLOUTS = 16, 8
ITEMS = {"name": "catalog", "args": {"name": "items"}}
DISTINCT = {"beam_width": ROLLOUTS, "stochastic_beams": True, "logits_processors": [ITEMS]}

shop = Shop()
model = train(shop, steps=100)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
revenue = torch.tensor([price * in_stock for _, price, in_stock in shop.stock()])

engine = Engine(model)
engine.catalogs.put("items", dict(enumerate(shop.tokens.tolist())))

for step in range(61):
    prompts = torch.from_numpy(shop.tokens[shop.histories(PROMPTS, HISTORY)]).flatten(1)
    draws = to_tensors(results := engine.generate_many(prompts, Params(**DISTINCT, seed=step)))
    rewards = revenue[torch.tensor([[each.entry for each in r.outputs] for r in results])]
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    # Two steps on each batch. The ratio to the draws' own probabilities limits the second.
    texts = torch.cat([prompts.repeat_interleave(ROLLOUTS, 0), draws.token_ids.flatten(0, 1)], 1)
    for _ in range(2):
        logits = model(texts[:, :-1], logits_to_keep=draws.mask.shape[2]).logits
        logprobs = logits.log_softmax(2).view(*draws.mask.shape, -1)
        ratios = (logprobs.gather(3, draws.token_ids[..., None])[..., 0] - draws.logprobs).exp()
        gains = [each * advantages[..., None] for each in (ratios, ratios.clamp(0.8, 1.2))]
        (-torch.minimum(*gains)[draws.mask].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    engine.update_weights(model)
    if step % 20 == 0:
        print(f"Step {step}: mean reward {rewards.mean():.1f}")
