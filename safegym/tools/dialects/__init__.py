"""The wire formats of providers, read into the conversation model and written from it.

``chat``, ``responses`` and ``anthropic`` work on plain JSON values, and each has the same functions:

- ``read_messages(items)`` reads the messages of a request or a log.
- ``read_response(body)`` reads a whole response as one turn, with the reason why it stopped.
- ``read_output(body)`` reads the same response in time order, with the results of tools that the provider ran itself.
- ``read_tools(definitions)`` reads tool definitions.
- ``write_messages(messages)`` writes the messages of a request.

What cannot be read raises a ``ValueError`` that names the cause. A part of an unknown type is never passed over, as
it may be a call. Ids are kept as they are: a missing one is empty, and they may repeat.
"""
