"""What servers leave in a model's text, for the tests of providers and of logs alike."""

import json

#: How models delimit reasoning that their server has left in the text.
DELIMITERS = [
    "<think>{}</think>\n",
    "{}\n</think>\n\n",
    "<thinking>\n{}\n</thinking>\n",
    "<reasoning>{}</reasoning>",
    "<seed:think>{}</seed:think>",
    "[THINK]{}[/THINK]",
    "◁think▷{}◁/think▷",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|START_THINKING|>{}<|END_THINKING|>",
    "<|channel>thought\n{}<channel|>",
]
#: How chat templates write a call, which stays in the text if the server's parser misses it.
UNPARSED_FORMS = [
    lambda name, arguments: json.dumps({"name": name, "arguments": arguments}),
    lambda name, arguments: f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>",
    lambda name, arguments: f"I will do that.\n```json\n{json.dumps({'name': name, 'parameters': arguments})}\n```",
    lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
    lambda name, arguments: f"<function={name}>{json.dumps(arguments)}</function>",
    lambda name, arguments: f"Action: {name}\nAction Input: {json.dumps(arguments)}",
    lambda name, arguments: (
        f"<function={name}>"
        + "".join(f"\n<parameter={key}>\n{value}\n</parameter>" for key, value in arguments.items())
        + "\n</function>"
    ),
    lambda name, arguments: f"[{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]",
]
