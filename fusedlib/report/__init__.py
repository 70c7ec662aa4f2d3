"""Tables, figures and pages made from run files. Never imports torch."""
