//! The `metasrv` command: the server, the datanode, and a client for both. A [`Program`] is that command with procedure
//! types of your own, and docs/procedures.md is its tutorial.

#![warn(missing_docs)]

mod args;
mod commands;
mod config;
mod conformance;
mod demo;
mod error;
mod input;
mod limits;
mod logging;
mod migrations;
mod node_http;
mod output;
mod process;
mod program;
mod security;
mod services;
mod signals;

use std::process::ExitCode;

use clap::CommandFactory;
use metasrv_ddl::Extensions;
pub use metasrv_ddl::procedure;
pub use metasrv_types::quote_identifier;
use tokio::runtime::Builder;

use crate::args::{Cli, ClientCommand, Command, ServerCommand};
use crate::error::{Error, Result};
use crate::output::{Output, note};
pub use crate::program::{Program, schema_locks, sql, table_locks, table_poison};

fn main(extensions: Extensions) -> ExitCode {
    let result = match config::parse(&std::env::args_os().collect::<Vec<_>>()) {
        Ok(Ok(cli)) => run(cli, extensions),
        Ok(Err(refusal)) if refusal.use_stderr() => {
            // clap quotes the words that it refuses.
            note(metasrv_sql::mask_passwords(refusal.to_string().trim_end()));
            return ExitCode::from(2);
        }
        Ok(Err(help)) => Output::new(false).line(help.to_string().trim_end()),
        Err(error) => Err(error),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    let label = if matches!(error, Error::Unfinished { .. }) { "" } else { "error: " };
    note(format_args!("{label}{}", metasrv_sql::mask_passwords(&error.to_string())));
    ExitCode::from(error.exit_code())
}

fn run(Cli { command, global }: Cli, extensions: Extensions) -> Result {
    let is_service = matches!(command, Command::Server { command: None, .. } | Command::Datanode(_) | Command::Dev(_));
    logging::start(&global.log, is_service);
    process::keep_files_private();
    if is_service {
        process::raise_open_files_limit();
    }
    if global.exit_with_stdin {
        signals::exit_with_stdin();
    }
    let mut builder = if is_service { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = builder.enable_all().build().map_err(|error| Error::failed(format!("cannot start: {error}")))?;
    let output = Output::new(global.json);
    let result = runtime.block_on(async {
        match command {
            Command::Demo { file } => demo::run(file.as_deref(), &output).await,
            Command::Dev(args) => services::dev(args, extensions, &global.credentials, &output).await,
            Command::Server { command: None, args } => {
                services::server(args, extensions, &global.credentials, &output).await
            }
            Command::Server { command: Some(ServerCommand::List), .. } => {
                commands::run(ClientCommand::ListServers, global, output).await
            }
            Command::Datanode(args) => services::datanode(args, &global, &output).await,
            Command::Restore(args) => commands::recovery::restore(args, &global, &output).await,
            Command::Client(command) => commands::run(command, global, output).await,
            Command::Conformance { address } => conformance::run(&address, &global, &output).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "metasrv", &mut script);
                output.write(&script)
            }
        }
    });
    runtime.shutdown_timeout(limits::GRACE);
    result
}
