# What `<<name>>` stands for in an opener. None of it may be a held-out subject of prompts.py.
entity: [
  Lake Baikal, The Hanseatic League, Ada Lovelace, The Battle of Lepanto, Photosynthesis, The Trans-Siberian Railway,
  Akira Kurosawa, The snow leopard, Timbuktu, The Peace of Westphalia, Tungsten, The Tale of Genji, Frida Kahlo,
  The Panama Canal, Saturn, The Maurya Empire, Malaria, The Tour de France, Hagia Sophia, Johann Sebastian Bach,
  The Atacama Desert, Plate tectonics, The Suffragettes, Tetris, Nelson Mandela, The honey badger, Edinburgh Castle,
  The Apollo 12 mission, Stoicism, The Mekong, Casablanca, The Bretton Woods system, Ibn Battuta, The giant sequoia,
  HMS Beagle, The Meiji Restoration, Insulin, Serena Williams, Machu Picchu, The printing press, Moby-Dick,
  The Dust Bowl, Zoroastrianism, The Golden Gate Bridge, Emmy Noether, The Punic Wars, Reykjavik, The octopus,
  Impressionism, The transistor, Catherine the Great, The Boston Red Sox, Sanskrit, The Great Fire of London,
  Stegosaurus, The Berlin Airlift, Chinua Achebe, The Crab Nebula, Magna Carta, Tasmania, Doctor Who, The Bauhaus,
  Sitting Bull, The Supermarine Spitfire, Osiris,
]
topic: [
  urban flooding, remote work, electric buses, soil erosion, public libraries, food prices, sign language,
  satellite launches, rent control, marathon training, data privacy, glacier retreat, school funding, organ donation,
  container shipping, street photography, gene editing, pension reform, wildfire smoke, museum thefts, microplastics,
  start-up funding, night trains, diabetes, tariffs, machine translation, drinking water, board games, nuclear fusion,
  home insulation, dog training, labour unions, meditation, lithium mining, stand-up paddling, ransomware,
  vegetable gardening, student debt, migraine, film editing, overfishing,
]
task: [
  resize an image, hash a password, paginate query results, limit the rate of calls, send an email with attachments,
  diff two files, escape HTML, convert currencies, compress a stream, render a template, migrate a database schema,
  verify a signature, balance a binary tree, count word frequencies, serve static files, resample an audio signal,
  parse command-line options, train a classifier, lock a shared resource, serialize an object, wrap long lines,
  detect a text's encoding, plot a histogram, open a TLS connection, fit a curve, expand environment variables,
  manage user sessions, build a search index, simulate a queue, unpack an archive, generate unique ids,
  draw a progress bar, load plugins, deduplicate records, handle keyboard events, solve a sudoku, track stock levels,
]
program: [
  fsmark, netprobe, pkgsync, keyringd, imgpack, tzconv, lsport, dbsnap, mailq2, certwatch, blkcopy, procmon, fontls,
  quotactl, relayd, mkbundle, syncat, objtrim, usbreset, patchq, dnsq, tapeio, vmctl,
]
name: [
  Maria, Tomasz, Aisha, Kenji, Olivia, Rahul, Ingrid, Mateo, Chloe, Kwame, Leila, Henry, Mei, Dmitri, Sofia, Tariq, Nora,
]
city: [
  Nairobi, Toronto, Osaka, Lisbon, Chicago, Mumbai, Oslo, Lima, Sydney, Cairo, Warsaw, Denver, Jakarta, Dublin, Seoul,
]
language: [Python, JavaScript, Python, Rust, Java, Go, C++, TypeScript, C#, Bash, Kotlin]
