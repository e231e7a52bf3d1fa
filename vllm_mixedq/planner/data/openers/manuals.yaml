manual:
  - |-
    <<PROGRAM>>(1)                General Commands Manual                <<PROGRAM>>(1)

    NAME
           <<program>> - <<task>>

    SYNOPSIS
           <<program>> [OPTION]... [FILE]...

    DESCRIPTION
  - |-
    :mod:`<<program>>` --- <<Task>>
    ==========================================

    .. module:: <<program>>

    This module provides
  - |-
    OPTIONS
           -a, --all
                  Do not skip entries that are <<hidden|empty|locked|unchanged>>. This option has no effect unless
                  --<<recursive|force|verbose|follow>> is also given.

           -
  - "# <<program>>\n\nA small library to <<task>>.\n\n## Installation\n\n"
  - |-
    RETURN VALUE
           On success, <<program>>_<<open|read|wait|bind>>() returns a nonnegative integer. On error, -1 is
           returned, and errno is set to indicate the error.

    ERRORS
           EACCES
  - "Section <<day>>. <<Limitation of liability|Termination|Definitions|Grant of licence>>.\n\nSubject to the terms and conditions of this Agreement,"
  - |-
    <<program>>.conf(5)

    DESCRIPTION
    The file /etc/<<program>>.conf is read when the daemon starts. Each line holds a keyword and its arguments. Empty lines and lines that begin with '#' are ignored. The keywords are:

    <<ListenAddress|MaxRetries|LogLevel|Timeout>>
  - "# Changelog\n\n## [2.<<day>>.0]\n\n### Fixed\n\n- `<<program>>` no longer"
  - "The \"<<with|try|import|for>>\" statement\n********************\n\nThe following rules apply when the statement is executed. If the"
  - |-
    RFC <<year>>            The <<PROGRAM>> Protocol            Standards Track

    3.<<day>>.  Message Format

       A client MUST
  - "Usage: <<program>> [options] <command> [args]\n\n<<Task>>.\n\nOptions:\n  -h, --help"
  - "API reference\n\n### POST /v1/<<orders|sessions|uploads|invoices>>\n\nUse this endpoint to <<task>>.\n\n| Parameter | Type | Description |\n|"
  - |-
    .TH <<PROGRAM>> 8
    .SH NAME
    <<program>> \- <<task>>
    .SH SYNOPSIS
    .B
  - "<<day>>.3 <<Shell expansions|Pattern matching|Signals|Redirections>>\n\nWhen the shell reads a command, it first"
  - "Help on class <<Reader|Context|Pool|Formatter>> in module <<program>>:\n\nclass <<Reader|Context|Pool|Formatter>>(builtins.object)\n |  Used to <<task>>.\n |\n |"
  - |-
    ENVIRONMENT
           <<PROGRAM>>_PATH
                  If this variable is set, its value is a colon-separated list of directories
  - "Administrator's guide\n\nHow to <<task>>\n\nBefore you begin, make sure that"
  - "NAME\n    <<Net|File|Text|Data>>::<<Program>> - Perl extension to <<task>>\n\nDESCRIPTION\n    "
  - "Owner's manual: <<dishwasher|cordless drill|router|heat pump>>\n\nTroubleshooting\n\nWARNING:"
  - "<<program>>-<<merge|fetch|prune|status>>(1)\n\nBy default, the command <<compares|updates|removes|lists>> every reference that the configuration names. When --dry-run is given,"
  - "IN THE COURT OF APPEALS\n\nNo. <<number>>-<<year>>\n\nThe appellant challenges the regulation of <<topic>>. We"
