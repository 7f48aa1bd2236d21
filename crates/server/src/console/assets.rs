//! The console's files, built into the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::HEADERS;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../console/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style/base.css",
    "style/drawings.css",
    "style/parts.css",
    "chart.js",
    "controls.js",
    "dom.js",
    "format.js",
    "graph.js",
    "main.js",
    "parts.js",
    "route.js",
    "timeline.js",
    "pages/fleets.js",
    "pages/jobs.js",
    "pages/overview.js",
    "pages/poisons.js",
    "pages/procedure.js",
    "pages/procedures.js",
    "pages/tables.js",
    "pages/waits.js",
];

pub(super) fn router() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, content)| {
        let path = if name == "index.html" { "/".to_owned() } else { format!("/console/{name}") };
        let kind = [(header::CONTENT_TYPE, content_type(name))];
        router.route(&path, get(move || std::future::ready((HEADERS, kind.clone(), content))))
    })
}

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}
