"""From model files and a request to exact token ids. No I/O after loading.

`Renderer` is the entry point. A chat request passes through these steps:

    selection.py   picks the model's `Format`, which is usually its Jinja chat template
    messages/      reshapes the messages into a `Chat` that this format shows in full
    renderers/     writes the chat as text, through jinja/, or as ids
    encoding/      tokenizes the text, with the vocabulary that model/ and tokenizers/ have loaded

incremental/ lets a conversation's next turn skip most of that work. control.py explains how text that looks
like a control token is kept from becoming one.
"""
