//! One tab of headless Chromium, driven over the DevTools protocol on a pair of pipes.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use metasrv_testing::PATIENCE;
use serde_json::{Value, json};
use tempfile::TempDir;

const FLAGS: [&str; 9] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
];

pub struct Browser {
    process: Child,
    messages: Receiver<Value>,
    last_id: u64,
    session: Option<Value>,
    /// Uncaught exceptions and breaches of the content security policy.
    faults: Vec<Value>,
    profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let profile = tempfile::Builder::new().prefix("metasrv-test-").tempdir().unwrap();
        let mut command = Command::new("sh");
        // Chromium reads commands from descriptor 3, and answers on 4.
        command.args(["-c", r#"exec "$@" 3<&0 4>&1 0</dev/null 1>&2"#, "sh"]).arg(metasrv_testing::chromium());
        command.args(FLAGS).arg(format!("--user-data-dir={}", profile.path().display()));
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let log = File::create(profile.path().join("log")).unwrap();
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let (output, (sender, messages)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output
                .split(0)
                .map_while(Result::ok)
                .try_for_each(|text| sender.send(serde_json::from_slice(&text).unwrap()))
        });

        let mut browser = Self { process, messages, last_id: 0, session: None, faults: Vec::new(), profile };
        let clipboard = ["clipboardReadWrite", "clipboardSanitizedWrite"];
        browser.call("Browser.grantPermissions", json!({ "permissions": clipboard }));
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({ "targetId": tab, "flatten": true }));
        browser.session = Some(attached["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser.call("Emulation.setFocusEmulationEnabled", json!({ "enabled": true }));
        browser.resize(1280, 500);
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.try_call(method, params).unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    fn try_call(&mut self, method: &str, params: Value) -> Result<Value, Value> {
        self.last_id += 1;
        let mut request = json!({ "id": self.last_id, "method": method, "params": params });
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        // If Chromium has gone, the wait below says why.
        let _ = self.process.stdin.as_mut().unwrap().write_all(format!("{request}\0").as_bytes());
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).unwrap_or_else(|error| {
                let log = std::fs::read_to_string(self.profile.path().join("log")).unwrap();
                panic!("Chromium did not answer {method}: {error}\n{log}")
            });
            if message["id"] == self.last_id {
                return if message["error"].is_null() { Ok(message["result"].take()) } else { Err(message) };
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["source"] == "security" {
                self.faults.push(message);
            }
        }
    }

    fn try_eval(&mut self, script: &str) -> Result<Value, Value> {
        let params = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.try_call("Runtime.evaluate", params)?;
        if answer["exceptionDetails"].is_null() { Ok(answer["result"]["value"].take()) } else { Err(answer) }
    }

    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Value {
        self.try_eval(script).unwrap_or_else(|error| panic!("{script}: {error:#}"))
    }

    /// Waits until the script gives `true`.
    #[track_caller]
    pub fn until(&mut self, script: &str) {
        let deadline = Instant::now() + PATIENCE;
        while self.try_eval(script) != Ok(json!(true)) {
            assert_eq!(self.faults, [] as [Value; 0]);
            assert!(Instant::now() < deadline, "never {script}:\n{}", self.text("body"));
            std::thread::sleep(Duration::from_millis(30));
        }
        assert_eq!(self.faults, [] as [Value; 0]);
    }

    /// Waits until one of the elements that match holds all of `needles`.
    #[track_caller]
    pub fn sees(&mut self, selector: &str, needles: &[&str]) {
        self.until(&format!("Boolean({})", find(selector, needles)));
    }

    /// Waits for such an element, and presses Enter on it.
    #[track_caller]
    pub fn activate(&mut self, selector: &str, needle: &str) {
        self.sees(selector, &[needle]);
        self.eval(&format!("{}.focus()", find(selector, &[needle])));
        self.press("Enter", "\r", 13);
    }

    pub fn press(&mut self, key: &str, text: &str, code: u32) {
        for kind in ["keyDown", "keyUp"] {
            let event = json!({ "type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code });
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.eval(&format!("document.querySelector({}).innerText", json!(selector))).as_str().unwrap().to_owned()
    }

    /// Saves the page in both themes, if METASRV_TEST_SCREENSHOTS names a folder.
    pub fn screenshot(&mut self, name: &str) {
        let Some(folder) = std::env::var_os("METASRV_TEST_SCREENSHOTS") else { return };
        let height = self.eval("document.documentElement.scrollHeight").as_u64().unwrap();
        self.resize(1280, height as u32);
        for theme in ["dark", "light"] {
            let features = json!([{ "name": "prefers-color-scheme", "value": theme }]);
            self.call("Emulation.setEmulatedMedia", json!({ "features": features }));
            let image = self.call("Page.captureScreenshot", json!({}));
            let file = Path::new(&folder).join(format!("{name}-{theme}.png"));
            std::fs::write(file, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap()).unwrap();
        }
        self.resize(1280, 500);
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let metrics = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", metrics);
    }
}

/// A script that gives the first element that matches, and whose text or label holds all of `needles`.
fn find(selector: &str, needles: &[&str]) -> String {
    let (selector, needles) = (json!(selector), json!(needles));
    format!(
        "[...document.querySelectorAll({selector})]
            .find(found => {needles}.every(needle => (found.ariaLabel ?? found.textContent).includes(needle)))"
    )
}

impl Drop for Browser {
    /// Its helper processes end with it.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
