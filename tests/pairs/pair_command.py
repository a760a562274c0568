"""An agent that is a program of its own, and makes one call."""

import json
import os
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

prompt = json.load(sys.stdin)["prompt"]
messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
url = urlsplit(os.environ["OPENAI_BASE_URL"])
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
connection = HTTPConnection(url.netloc)
body = json.dumps({"messages": messages})
connection.request("POST", f"{url.path}/chat/completions", body, headers)
print(json.dumps(json.load(connection.getresponse())["choices"][0]["message"]["content"] or ""))
