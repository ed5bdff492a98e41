"""A tiny data set, and the training bar as a user reads and presses it."""

import threading

import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support.view import until

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(2))
Y = (X[:, 0] > 0).long()
DATA = DataLoader(TensorDataset(X, Y), 32)
STEP, STOP = "Train one step", "Stop training"


def progress(view):
    return view.screen.panels.training._progress.value


def step(view, times=1):
    status = view.bench._session.view.training
    wanted = times + (status.progress.timeline.steps if status.is_under_way else 0)
    for _ in range(times):
        view.control(STEP).click()
    until(lambda: f" {wanted} of" in progress(view))


def train(view):
    view.control("Train").click()
    until(lambda: view.control("Train"))


def train_on(view):
    view.control("epochs").value = 10**6
    view.control("Train").click()


def training_threads():
    return [thread for thread in threading.enumerate() if thread.name == "workbench-training"]
