chat:
  - - user: "What should I know about <<topic>>? Keep it practical."
  - - user: "Show me how to <<task>> in <<language>>."
  - - user: "I have four days in <<city>> and not much money. Plan my trip."
  - - user: "Tell me about <<entity>>, and why people still talk about it."
  - - user: "my friend <<name>> stopped answering my messages and i dont know what i did wrong. what do i say"
  - - user: "Rewrite this so that it sounds professional: \"hey, the report on <<topic>> is late again, we need it by friday or the whole thing slips\""
  - - user: "Write a <<poem|limerick|toast>> for <<name>>, who is moving to <<city>>."
  - - user: "Compare two approaches to <<topic>> in a Markdown table, then recommend one."
  - - user: "Summarize in two sentences, then list the open questions:\n\nThe council of <<city>> met on Monday to discuss <<topic>>. Members agreed that the budget was too small, but not on where to find more money, and put off the vote until spring."
  - - user: "What can I cook tonight with <<eggs, rice and spinach|potatoes and a tin of tuna|tofu and noodles>>?"
  - - user: "Why does this fail?\n\n```python\nitems = {'<<program>>': <<day>>}\nfor key in items:\n    del items[key]\n```"

conversation:
  - - system: "You are a patient tutor. Answer briefly, and end with a question."
    - user: "We started <<topic>> in class today and I got lost."
    - assistant: "That happens to everyone. Which part was the first that did not make sense?"
    - user: "Pretty much the beginning. What is it, and why does it matter?"
  - - user: "I need to <<task>>. Where do I start?"
    - assistant: "It depends on your language, and on how large the input is. What are you using?"
    - user: "<<language>>, and it's small. Can you give me the code?"
  - - system: "You work in customer support for an online shop. Be polite, and never promise a refund."
    - user: "Order <<year>> was supposed to reach <<city>> <<day>> days ago. Where is it?"
  - - user: "Hello"
    - assistant: "Hello! What can I do for you?"
    - user: "Who or what is <<entity>>?"
  - - system: "Extract the facts from the user's message. Reply with JSON only."
    - user: "<<name>>, <<number>>, moved to <<city>> last year and writes a newsletter on <<topic>>."
  - - system: "You are <<name>>, the keeper of an inn in a fantasy town. Stay in character."
    - user: "*shakes the rain off my cloak* Any rooms left?"
    - assistant: "One, above the stables. Three silver, and I ask no questions."
    - user: "I'll take it. What do you know about the tower on the hill?"
  - - user: "Suggest a title for my essay on <<topic>>."
    - assistant: "How about \"<<Topic>>: What Comes Next\"?"
    - user: "No, that's dull. Give me five better ones, and an outline for the best."
  - - system: "Answer from the context alone, and say so if it does not hold the answer."
    - user: "Context: <<program>> 2.<<day>> can <<task>>. It needs 4 GB of memory, and runs on Linux only.\n\nQuestion: Can I use it on a Mac, and what else do I need?"
  - - system: "You are a senior engineer who reviews code. Be direct."
    - user: "My colleague wrote 600 lines of <<language>> to <<task>>, with no tests. What do I ask for first?"

# These are written in thinking mode, where the chat template has one.
reasoning:
  - - user: "<<name>> cycles <<number>> km at <<day>> km/h, rests for 20 minutes, and returns at half the speed. How long does the trip take?"
  - "Theorem. <<Every bounded monotone sequence converges|There are infinitely many primes|A tree on $n$ vertices has $n - 1$ edges>>.\n\nProof. Suppose"
  - - user: "Find the remainder when $<<day>>^{<<number>>}$ is divided by 7. Put the answer in \\boxed{}."
  - "Question: A tank holds <<year>> litres, and loses <<day>> litres an hour. How much is left after <<number>> hours?\nAnswer: First,"
  - - user: "<<name>> is older than Sam, Sam is older than Lee, and Kim is younger than <<name>> but older than Lee. What can we tell about their order, and what can't we?"
  - "Example <<day>>. Evaluate $\\int_0^1 x^{<<day>>} \\ln x \\, dx$.\n\nIntegrating by parts,"
  - - user: "A bag has <<day>> red balls and <<number>> blue ones. Two are drawn. What is the probability that they match?"
  - - user: "A <<day>> kg block slides down a <<number>> degree slope without friction. Its acceleration is:\nA. g\nB. g sin θ\nC. g cos θ\nD. zero\n\nChoose one, and justify it."
  - "Definition <<day>>.1. A <<group|metric space|random variable>> is"
  - - user: "What is the fastest way to find the <<day>>th largest of n numbers? Work out its time complexity."
  - - user: "Estimate how many <<bicycles|dentists|cups of coffee>> there are in <<city>>. Show your reasoning."

# `tool` is a function's name, its description and its parameters' types. `call` has the arguments, `result` the reply.
tools:
  - - tool: [get_weather, Get the forecast for a city., {city: string, days: integer}]
    - user: "Do I need a coat in <<city>> tomorrow?"
    - call: {city: <<city>>, days: 1}
    - result: '{"high_c": <<day>>, "rain": true}'
  - - tool: [search, Search the web., {query: string}]
    - user: "Find the latest news on <<topic>>."
  - - tool: [run_shell, Run a shell command., {command: string}]
    - user: "Why won't <<program>> start?"
    - call: {command: systemctl status <<program>>}
    - result: "Active: failed (exit code 1)\nbind: address already in use (port <<year>>)"
  - - tool: [add_event, Add an event to the calendar., {title: string, start: string}]
    - user: "Book lunch with <<name>> on June <<day>> at noon."
  - - tool: [query_database, Run a SQL query., {sql: string}]
    - user: "How many customers do we have in <<city>>?"
    - call: {sql: "SELECT COUNT(*) FROM customers WHERE city = '<<city>>'"}
    - result: "[[<<year>>]]"
  - - tool: [write_file, Create or replace a file., {path: string, content: string}]
    - user: "Save a <<language>> program to <<task>>."
  - - tool: [calculate, Evaluate an expression., {expression: string}]
    - user: "What is <<day>>% of <<year>>?"
