# The client carries the skill's text, so that `skill install` needs neither the daemon nor a data folder.
skill = import('fs').read('skill/agentbox/SKILL.md')
foreach pair : [['\\', '\\\\'], ['"', '\\"'], ['\n', '\\n']]
  skill = skill.replace(pair[0], pair[1])
endforeach
configure_file(output: 'skill.h', configuration: {'SKILL_TEXT': '"' + skill + '"'})
