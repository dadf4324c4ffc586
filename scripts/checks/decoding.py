"""The part that decodes.  B rows, L the prompt's length, N new tokens, V vocab."""

import torch

import moezoo
from checks.models import MODELS, model_folder
from checks.parts import Check

NEW_TOKENS = 32
# Rounding may flip a close call, so tokens are not compared. Random tokens would fall short by 3 or more.
TOLERANCE = 0.1  # of the mean shortfall from the best logit, in standard deviations of the logits


@torch.no_grad()
def decode(check: Check) -> None:
    for name in MODELS:
        dtype = torch.bfloat16 if check.on_gpu else torch.float32
        model = moezoo.from_pretrained(model_folder(check, name), device=check.device, dtype=dtype)
        ids_BL = torch.randint(256, (2, 100), generator=torch.Generator().manual_seed(0)).to(check.device)
        mask_BL = torch.ones_like(ids_BL)
        mask_BL[1, :37] = 0
        whole = moezoo.generate(model, ids_BL, attention_mask=mask_BL, max_new_tokens=NEW_TOKENS)
        chosen_BN = whole[:, -NEW_TOKENS:]
        mask = torch.cat([mask_BL, torch.ones_like(chosen_BN)], dim=1)
        logits_BNV = model(whole, attention_mask=mask).logits[:, -NEW_TOKENS - 1 : -1].float()
        behind_BN = logits_BNV.amax(dim=-1) - logits_BNV.gather(-1, chosen_BN[..., None])[..., 0]
        shortfall, same = float(behind_BN.mean() / logits_BNV.std()), int((behind_BN == 0).sum())
        text = f"{name}: {same} of {chosen_BN.numel()} tokens are the likeliest; the mean shortfall is {shortfall:.4f}."
        check.record(f"- {text}", faults=[] if shortfall < TOLERANCE else [text], **{name: {"shortfall": shortfall}})
