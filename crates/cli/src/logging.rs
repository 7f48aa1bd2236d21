//! Logs on standard error, as text or as one flat JSON object a line.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// Set for a service that logs JSON, whose standard error then holds nothing else.
static ONLY_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Args)]
pub(crate) struct LogArgs {
    /// How logs are written to standard error
    #[arg(long, global = true, env = "METASRV_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text", ignore_case = true)]
    log_format: Format,
    /// What is logged, such as debug or info,metasrv_procedure=debug [default: info; for client commands, warn]
    #[arg(long, global = true, env = "METASRV_LOG", value_name = "FILTER", value_parser = filter)]
    log_filter: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

fn filter(text: &str) -> Result<String, tracing_subscriber::filter::ParseError> {
    EnvFilter::try_new(text.trim()).map(|_| text.trim().to_owned())
}

pub(crate) fn start(args: &LogArgs, is_service: bool) {
    let given = args.log_filter.as_deref().filter(|filter| !filter.is_empty());
    let filter = EnvFilter::new(given.unwrap_or(if is_service { "info" } else { "warn" }));
    let filtered = tracing_subscriber::registry().with(filter);
    if args.log_format == Format::Json {
        ONLY_JSON.store(is_service, Ordering::Relaxed);
        return filtered.with(JsonLines).init();
    }
    let text = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        // It would report a closed standard error by panicking.
        .log_internal_errors(false);
    filtered.with(text).init();
}

/// Writes a message for people as a log line, if standard error takes nothing else. Returns whether it did.
pub(crate) fn divert(text: &impl fmt::Display) -> bool {
    let only_json = ONLY_JSON.load(Ordering::Relaxed);
    if only_json {
        let text = text.to_string();
        let labelled = |label, level| Some((level, text.strip_prefix(label)?));
        let found = labelled("error: ", Level::ERROR).or_else(|| labelled("warning: ", Level::WARN));
        let (level, message) = found.unwrap_or((Level::INFO, &text));
        write_json(level, "metasrv", Fields(vec![("message", message.into())]));
    }
    only_json
}

/// Unlike tracing's own JSON, it puts the fields of spans beside those of the event. So `procedure_id` is in the same
/// place on every line, whichever of them gave it.
struct JsonLines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            fields.0.extend(span.extensions().get::<Fields>().iter().flat_map(|own| own.0.iter().cloned()));
        }
        event.record(&mut fields);
        write_json(*event.metadata().level(), event.metadata().target(), fields);
    }
}

fn write_json(level: Level, target: &str, fields: Fields) {
    #[derive(Serialize)]
    struct Line<'a> {
        time: String,
        level: String,
        target: &'a str,
        message: Option<Value>,
        #[serde(flatten)]
        fields: Map<String, Value>,
    }

    let mut fields: Map<_, _> = fields.0.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let line = Line { time, level: level.as_str().to_lowercase(), target, message: fields.remove("message"), fields };
    if let Ok(text) = serde_json::to_string(&line) {
        // There is nowhere left to report that standard error failed.
        let _ = std::io::stderr().write_all((text + "\n").as_bytes());
    }
}

#[derive(Default)]
struct Fields(Vec<(&'static str, Value)>);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.push((field.name(), format!("{value:?}").into()));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.push((field.name(), value.into()));
    }
}
