# A general model goes on to medicine leaflets, replaying its own corpus. Some pairs are held out for validation.
origin: runs/wmt17
train: [emea/EMEA.de-en.en, emea/EMEA.de-en.de]
out: runs/medical
add_tokens: 2000
