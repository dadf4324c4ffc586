"""Runs a model a block at a time, so that neither its weights nor a long example has to fit the device."""
