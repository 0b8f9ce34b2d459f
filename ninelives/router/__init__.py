"""`ninelives route`: a front for servers, through which a call outlives the one that it runs on."""
