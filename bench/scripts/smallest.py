"""The smallest torch program that causes one compile, and ends when that is in service."""

import time

import torch

import farcall
from bench.scripts.models import rms_norm

if __name__ == "__main__":
    script = farcall.script(rms_norm)
    while not (script.stats()["stage"] or script.stats()["failed_jobs"]):
        script(torch.ones(128, 512), torch.ones(512))
        time.sleep(0.005)
