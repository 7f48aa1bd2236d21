//! Parses the command line with `--config FILE` beneath it. A file's values become the flags' defaults,
//! so a flag wins over a variable, a variable over the file, and all three are checked by the same parser.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ContextKind;
use clap::{Arg, Command, CommandFactory, FromArgMatches};
use toml::{Table, Value};

use crate::args::Cli;
use crate::error::{Error, Result};
use crate::input::Source;
use crate::limits::MAX_CONFIG_BYTES;
use crate::output::join;

/// The commands whose own flags a file may set.
const SERVICES: [&str; 3] = ["server", "datanode", "dev"];

/// The outer error is the file's; the inner one is clap's, which also carries `--help` and `--version`.
pub(crate) fn parse(words: &[OsString]) -> Result<Result<Cli, clap::Error>> {
    let mut command = Cli::command();
    if let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(words)
        && let Some(path) = matches.get_one::<PathBuf>("config")
    {
        let source = Source::new(path);
        let text = source.read_text(MAX_CONFIG_BYTES).map_err(Error::usage)?;
        let service = matches.subcommand_name().filter(|name| SERVICES.contains(name));
        command =
            with_file(command, service, &text).map_err(|cause| Error::usage(format!("{}: {cause}", source.name())))?;
    }
    Ok(command.try_get_matches_from(words).and_then(|matches| {
        let mut cli = Cli::from_arg_matches(&matches)?;
        cli.global.credentials.keep_stronger_token(&matches);
        Ok(cli)
    }))
}

fn with_file(mut command: Command, service: Option<&str>, text: &str) -> Result<Command, String> {
    let global = settings(&command);
    // A client command may be given a service's file, for its `server` key.
    let services = command.get_subcommands().filter(|sub| match service {
        Some(name) => sub.get_name() == name,
        None => SERVICES.contains(&sub.get_name()),
    });
    let own: Vec<Arg> = services.flat_map(settings).collect();
    let mut seen = Vec::new();
    for (key, value) in parse_toml(text)? {
        let flag = key.to_ascii_lowercase().replace('_', "-");
        let Some(arg) = global.iter().chain(&own).find(|arg| arg.get_long() == Some(&flag)) else {
            let mut known: Vec<_> = global.iter().chain(&own).filter_map(Arg::get_long).collect();
            known.sort_unstable();
            known.dedup();
            return Err(format!("unknown key `{key}`. The keys are, all at the top level: {}", join(known)));
        };
        if seen.contains(&flag) {
            return Err(format!("key `{key}` is set twice"));
        }
        seen.push(flag);
        let value = match value {
            Value::Boolean(is_on) if !arg.get_action().takes_values() => Ok(is_on.to_string()),
            value => flag_value(&value),
        };
        let value = value.and_then(|value| check(arg, value)).map_err(|cause| format!("key `{key}`: {cause}"))?;
        let is_hidden = arg.get_action().takes_values();
        let set = |arg: Arg| arg.default_value(value).hide_default_value(is_hidden).required(false);
        if arg.is_global_set() {
            command = command.mut_arg(arg.get_id(), set);
        } else if let Some(service) = service {
            command = command.mut_subcommand(service, |sub| sub.mut_arg(arg.get_id(), set));
        }
    }
    Ok(command)
}

/// The flags that a variable may set are the ones that a file may set.
fn settings(command: &Command) -> Vec<Arg> {
    command.get_arguments().filter(|arg| arg.get_env().is_some() && arg.get_id() != "config").cloned().collect()
}

fn parse_toml(text: &str) -> Result<Table, String> {
    // The parser's own rendering quotes the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("line {line} is not valid TOML: {}", error.message())
    })
}

fn flag_value(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Array(items) => Ok(items.iter().map(flag_value).collect::<Result<Vec<_>, _>>()?.join(",")),
        Value::Table(_) => Err("sections are not used: write its keys at the top level".to_owned()),
        other => Err(format!("expected a string or a number, not a {}", other.type_str())),
    }
}

/// Runs the flag's parser now, so that a bad value is blamed on the file.
fn check(arg: &Arg, value: String) -> Result<String, String> {
    let probe = Arg::new("value").value_parser(arg.get_value_parser().clone()).ignore_case(arg.is_ignore_case_set());
    match Command::new("probe").arg(probe).try_get_matches_from(["probe", "--", &value]) {
        Ok(_) => Ok(value),
        Err(error) => Err(match (std::error::Error::source(&error), error.get(ContextKind::ValidValue)) {
            (Some(cause), _) => cause.to_string(),
            (None, Some(choices)) => format!("it must be one of: {choices}"),
            (None, None) => error.kind().to_string(),
        }),
    }
}
