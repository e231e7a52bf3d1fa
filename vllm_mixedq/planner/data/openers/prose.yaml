encyclopedia:
  - "<<entity>>\n\n<<entity>>"
  - |-
    The <<siege of Harlow Bridge|battle of Cape Verran|raid on Saint-Aubin|Kessel offensive>> was fought between <<day>> and 30 September <<year>>, during the closing months of the war. The attacking force, about <<number>>00 men under
  - "= <<entity>> =\n\n== Background ==\n\n"
  - |-
    Edward <<Marlowe|Hastings|Okafor|Lindqvist>> (born <<day>> April <<year>>) was <<an English actor and director|an American politician and lawyer|a Nigerian footballer|a Swedish botanist>>, best known for
  - "<<entity>> - Wikipedia\n\nHistory\n\nThe earliest"
  - |-
    "<<The Long Way Down|Cold Harbour|Second Sight|A Matter of Trust>>" is the <<ninth episode of the third season of the American drama series|second novel by the Irish writer|fourth film directed by|first expansion to the role-playing game>>
  - "<<entity>>\n\nLegacy and reception\n\n<<Historians|Critics|Later scholars|Contemporary accounts>>"
  - |-
    <<Ashcombe|Port Ellery|Varenne|San Telmo>> is a <<market town and civil parish|city and county seat|commune|municipality>> on the north bank of the river, <<day>> miles from the coast. At the last census it had a population of
  - "'''<<entity>>'''"
  - |-
    The <<grey-backed thrush|banded river crab|alpine bellflower|lesser horseshoe bat>> is a species that was first described in <<year>>. Adults
  - "<<entity>>: an overview\n\nAlthough"
  - |-
    The <<Valiant|Kaiser|Aurora|Duquesne>> class was a group of four <<cruisers|battleships|locomotives|frigates>> built in the years after <<year>>. They were <<number>> feet long overall, with
  - "<<entity>>\n\nIn <<year>>, according to"
  - |-
    The <<1987–88|2004|1962|2011–12>> season was the club's <<day>>th in the top division. After finishing fourth the year before, the team
  - "<<entity>> (from the Concise Encyclopaedia)\n\nDescription\n\n"
  - |-
    <<State Route 47|The Church of St Mary|The Northgate Tunnel|Fort Halden>> is <<a highway|a listed building|a railway tunnel|a former stronghold>> in the east of the county. Construction began in <<year>>, and

prose:
  - "<<city>> (AP) — The government announced new measures on <<topic>> on Thursday, after"
  - "<<name>> had not meant to open the letter. It had lain on the hall table for <<day>> days, and"
  - "Abstract\n\nBackground: Little is known about the long-term effects of <<topic>>. Methods: We"
  - "Opinion | What everyone gets wrong about <<topic>>\n\n"
  - "\"You're late,\" said <<name>>, without looking up.\n\n\"The train from <<city>>"
  - "Shares <<fell|rose|were flat|rallied>> on Monday after the company reported quarterly revenue of $<<number>> million,"
  - "r/AskAnything · posted by u/<<program>>\n\nAnyone else fed up with <<topic>>? So last week i"
  - "It was in the winter of <<year>> that my uncle, a gentleman of small fortune and"
  - "<<Lentil soup|Chicken curry|Lemon tart|Mushroom risotto>>\n\nServes 4\n\nIngredients\n\n-"
  - "From: <<name>>\nTo: team\nSubject: Re: next steps on <<topic>>\n\nHi all,\n\n"
  - "The ship dropped out of orbit at dawn. Commander <<name>>"
  - "Chapter <<day>>. <<Topic>>\n\nLearning objectives\n\nBy the end of this chapter, you"
  - "Discharge summary\n\nThe patient is a <<number>>-year-old <<woman|man>> who presented with"
  - "INT. KITCHEN, <<city>> - NIGHT\n\n<<name>> stands at the window.\n\n"
  - "<<city>> won 3-1 on Saturday night, with two goals in the last <<day>> minutes."
  - "Three days in <<city>>: where to stay, eat and walk\n\n"
  - "<<Evening|The Orchard|To a Stranger|Low Tide>>\n\nThe light goes slowly from the hill,\n"
  - "Mr Speaker, I rise to speak about <<topic>>, because"
  - "★★☆☆☆ Stopped working after <<day>> days\n\nI bought this <<kettle|headset|printer|tent>>"
