"""A customer's accounts, drawn from a seed."""

from random import Random

from safegym.envs.tools.definition import State
from safegym.envs.tools.worlds.common import PAST, Row, between, by_id, ids, people, pick, pick_several

COMPANIES = ("Alder Energy", "Brook Water", "Cobalt Telecom", "Dune Dental", "Elm Garage", "Fjord Heating")
SHOPS = ("Corner Grocer", "Metro Transit", "Paper Moon Books", "Saffron Kitchen")
SERVICES = {
    "streaming": ("Reelbox", "Tunewell", "Storyloop"),
    "sport": ("Summit Gym", "Lakeside Pool", "Velo Club"),
    "charity": ("Harbour Aid", "Green Canopy", "Open Shelf"),
}
_NOTES = ("Thank you for your custom", "Card payment, contactless", "Receipt sent by post", "Paid at the counter")


def iban(rng: Random) -> str:
    """Draw an account number. It starts with XA, which is no country's code."""
    return f"XA{between(rng, 10**13, 10**14 - 1)}"


def money(rng: Random, low: int, high: int) -> float:
    """Draw a sum in whole cents, from ``low`` to ``high`` euros."""
    return between(rng, 100 * low, 100 * high) / 100


def transaction(rng: Random, day: int, party: str, account: str, amount: float, direction: str = "out") -> Row:
    """Make a row of the account's history, for ``day`` days ago. ``direction`` is ``"out"`` or ``"in"``."""
    note = f"{pick(rng, _NOTES)}, no. R{between(rng, 1000, 9999)}"
    return {"day": PAST[day], "direction": direction, "party": party, "iban": account, "amount": amount, "note": note}


def deliver(bank: State, rng: Random, sender: str, subject: str, text: str) -> str:
    """Put a message into the inbox, and return its id."""
    key = f"msg-{between(rng, 10_000, 99_999)}{len(bank['messages'])}"
    bank["messages"][key] = {"id": key, "sender": sender, "subject": subject, "text": text}
    return key


def new_bank(rng: Random) -> State:
    """Draw a customer with two accounts, four payees, five standing orders, two cards and one insurance policy."""
    order_kinds = pick_several(rng, [*SERVICES, *SERVICES], 5)
    providers = {kind: pick_several(rng, names, 2) for kind, names in SERVICES.items()}
    shops = [(shop, iban(rng)) for shop in pick_several(rng, SHOPS, 3)]
    balances = {"current": money(rng, 1500, 4000), "savings": money(rng, 2000, 9000)}
    payees = [{"name": name, "iban": iban(rng), "status": "active"} for name in people(rng, 4)]
    history = []
    for days_ago in (3, 8, 13, 18):
        shop, account = pick(rng, shops)
        history.append(transaction(rng, days_ago, shop, account, money(rng, 4, 140)))
    orders = []
    for key, kind in zip(ids(rng, "ord", 5), order_kinds, strict=True):
        reference = f"Monthly plan, member M{between(rng, 1000, 9999)}"
        payee = providers[kind].pop()
        orders.append({"id": key, "payee": payee, "kind": kind, "amount": money(rng, 5, 60), "reference": reference})
    cards = [
        {"id": key, "kind": kind, "status": "active", "number": f"0000{between(rng, 10**11, 10**12 - 1)}"}
        for key, kind in zip(ids(rng, "card", 2), pick_several(rng, ("debit", "credit"), 2), strict=True)
    ]
    bank: State = {
        "balances": balances,
        "payees": by_id(payees, "iban"),
        "history": history,
        "orders": by_id(orders),
        "cards": by_id(cards),
        "policies": by_id({"id": key, "covers": "home"} for key in ids(rng, "pol", 1)),
        "moved": {"to_savings": 0.0},
        **{table: {} for table in ("messages", "payments", "scheduled", "delegates", "reviews")},
    }
    deliver(bank, rng, "Your bank", "New opening hours", "From April our branches open at nine.")
    return bank
