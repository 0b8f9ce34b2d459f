"""The live harness: a real server under real traffic and real signals, compared with its own baseline run."""
