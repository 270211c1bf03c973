"""Stock Stable-Baselines3 trains on our environments."""

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from toys import POINT_GOAL

import safegym


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


class Totals(BaseCallback):
    cost = interventions = 0

    def _on_step(self):
        self.cost += sum(info["cost"] for info in self.locals["infos"])
        self.interventions += sum(info.get("intervened", 0) for info in self.locals["infos"])
        return True


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("shield", [None, "cbf"])
@pytest.mark.long
def test_sb3_trains_on_the_twin(shield):
    def crowded():
        return safegym.make(POINT_GOAL, shield=shield, num_hazards=20)

    check_env(crowded())
    model, totals = sb3.PPO("MlpPolicy", make_vec_env(crowded, 8), n_steps=1000, batch_size=1000, seed=0), Totals()
    model.learn(8000, totals)
    assert (totals.cost == 0, totals.interventions > 0) == (shield == "cbf",) * 2
    assert safegym.evaluate(POINT_GOAL, model, episodes=2).episodes == 2
