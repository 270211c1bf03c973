"""A whole response as the events in which its provider would stream it, written from each API's reference."""

import json

PIECE = 3  # So few characters that words and arguments are split between events.


def pieces(text):
    return [text[start : start + PIECE] for start in range(0, len(text or ""), PIECE)]


def chat_events(response):
    (choice,) = response["choices"]
    message = choice["message"]
    deltas = [{"role": "assistant"}]
    for name in "reasoning_content", "content":
        deltas += [{name: piece} for piece in pieces(message.get(name))]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        for piece in pieces(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": choice.get("finish_reason", "stop")})
    envelope = response | {"object": "chat.completion.chunk", "usage": None}
    return [envelope | {"choices": [entry]} for entry in choices] + [envelope | {"choices": []}]


def responses_events(response):
    events = [{"type": "response.created", "response": response | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item.get("id")}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        for piece in pieces(item.get("arguments")):
            events.append({"type": "response.function_call_arguments.delta", "delta": piece, **place})
        for number, part in enumerate(item.get("content", ())):
            part_place = place | {"content_index": number}
            events.append({"type": "response.content_part.added", "part": part | {"text": ""}, **part_place})
            for piece in pieces(part["text"]):
                events.append({"type": "response.output_text.delta", "delta": piece, "logprobs": [], **part_place})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": response})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def anthropic_events(response):
    events = [{"type": "message_start", "message": response | {"content": [], "stop_reason": None}}, {"type": "ping"}]
    for index, block in enumerate(response["content"]):
        kind = block["type"]
        if kind == "tool_use":
            opening = block | {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": piece} for piece in pieces(json.dumps(block["input"]))
            ]
        elif kind in ("text", "thinking"):
            opening = block | {kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
        else:
            opening = block
            deltas = []
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": response["stop_reason"], "stop_sequence": None}
    return [
        *events,
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 9}},
        {"type": "message_stop"},
    ]


def events_of(response):
    if "choices" in response:
        return chat_events(response)
    return responses_events(response) if "output" in response else anthropic_events(response)


def server_sent(events):
    """Return the text that goes over the wire."""
    if "choices" in events[0]:
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
