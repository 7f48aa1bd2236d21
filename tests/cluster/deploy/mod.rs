//! What is in deploy/, rendered by its own tools and started as processes; and the release tarball.

mod site;

use std::path::{Path, PathBuf};
use std::process::Command;

use metasrv_testing::{Process, compose, etcd_program, helm, python};
use serde_json::Value;

use self::site::{Site, Unit, assert_serves_securely};
use crate::harness::{Outcome, Running, text};

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn words(list: &Value) -> Vec<String> {
    items(list).map(|word| word.as_str().unwrap().to_owned()).collect()
}

/// A GET that, like a kubelet's, shows no credentials and takes any certificate.
fn get(url: &str) -> Vec<String> {
    ["curl", "--fail", "--insecure", "--noproxy", "*", url].map(String::from).into()
}

fn compose_unit(name: &str, service: &Value) -> Unit {
    let entrypoint = Some(words(&service["entrypoint"])).filter(|words| !words.is_empty());
    let env = service["environment"].as_object().into_iter().flatten();
    let folder = |volume| text(volume, "source").trim_end_matches("-credentials").to_owned();
    let mut mounts: Vec<_> =
        items(&service["volumes"]).map(|volume| (text(volume, "target"), folder(volume))).collect();
    mounts.push(("/credentials".into(), String::new()));
    let check = service["healthcheck"]["test"].as_array().map(|test| words(&test[1..].into()));
    Unit {
        host: name.to_owned(),
        command: [entrypoint.unwrap_or(vec!["metasrv".into()]), words(&service["command"])].concat(),
        env: env.map(|(name, value)| (name.clone(), value.as_str().unwrap().to_owned())).collect(),
        mounts,
        probes: check.into_iter().collect(),
    }
}

#[test]
#[ignore = "needs etcd and docker-compose: run scripts/test"]
fn the_compose_file_describes_a_secure_cluster() {
    let mut render = Command::new(compose());
    render.arg("--file").arg(repository("deploy/compose.yaml")).args([
        "--profile",
        "cli",
        "config",
        "--format",
        "json",
    ]);
    let rendered: Value = serde_json::from_str(&Outcome::of(render).expect(0).stdout).unwrap();
    let services = rendered["services"].as_object().unwrap();
    let units = services.iter().filter(|(_, service)| service["restart"].is_string());
    let units: Vec<_> = units.map(|(name, service)| compose_unit(name, service)).collect();
    let mut site = Site::new(units.iter().map(|unit| unit.host.clone()));
    let [credentials, cli] = ["credentials", "cli"].map(|name| compose_unit("server1", &services[name]));
    let mut command = site.command(&credentials, &credentials.command);
    // A health check calls localhost, which at the site is the unit's own address.
    command.args(units.iter().filter(|unit| !unit.probes.is_empty()).map(|unit| site.address(&unit.host)));
    Outcome::of(command).expect(0);
    site.start(&units);
    assert_serves_securely(&site.servers(&units), &format!("{}:2379", site.address("etcd1")), site.folder());
    Outcome::of(site.command(&cli, &["metasrv".into(), "verify".into()])).expect(0);
}

fn pod(set: &Value, index: u64) -> Unit {
    let (name, spec) = (format!("{}-{index}", text(&set["metadata"], "name")), &set["spec"]["template"]["spec"]);
    let container = &spec["containers"][0];
    let value = |variable: &Value| match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
        Some("metadata.name") => name.clone(),
        Some("metadata.labels['apps.kubernetes.io/pod-index']") => index.to_string(),
        _ => text(variable, "value").replace("$(POD)", &name),
    };
    let folder = |mount: &Value| {
        let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]);
        let secret = volume.and_then(|volume| volume["secret"]["secretName"].as_str()?.strip_prefix("prod-"));
        secret.map_or_else(|| format!("{name}-{}", text(mount, "name")), str::to_owned)
    };
    let probes = ["startupProbe", "livenessProbe", "readinessProbe"].map(|probe| &container[probe]["httpGet"]);
    let url = |probe: &Value| format!("{}://localhost:{}{}", text(probe, "scheme"), probe["port"], text(probe, "path"));
    Unit {
        host: format!("{name}.{}.data.svc.cluster.local", text(&set["spec"], "serviceName")),
        command: words(&container["command"]),
        env: items(&container["env"]).map(|variable| (text(variable, "name"), value(variable))).collect(),
        mounts: items(&container["volumeMounts"]).map(|mount| (text(mount, "mountPath"), folder(mount))).collect(),
        probes: probes.into_iter().filter(|probe| probe.is_object()).map(|probe| get(&url(probe))).collect(),
    }
}

#[test]
#[ignore = "needs etcd, helm and Python: run scripts/test"]
fn the_helm_chart_describes_a_secure_cluster() {
    let (mut render, mut to_json) = (Command::new(helm()), Command::new(python()));
    render.args(["template", "prod", "--namespace", "data"]).arg(repository("deploy/helm/metasrv"));
    to_json.args(["-c", "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.stdin))))"]);
    let objects = Running::start(to_json, Outcome::of(render).expect(0).stdout.as_bytes()).finish().expect(0).last();
    let of_kind = |kind: &'static str| items(&objects).filter(move |object| object["kind"] == kind);
    let mut units = Vec::new();
    for set in of_kind("StatefulSet") {
        let (spec, labels) = (&set["spec"], &set["spec"]["template"]["metadata"]["labels"]);
        assert!(of_kind("PodDisruptionBudget").any(|budget| budget["spec"]["selector"]["matchLabels"] == *labels));
        let service = of_kind("Service").find(|service| service["metadata"]["name"] == spec["serviceName"]).unwrap();
        assert_eq!(service["spec"]["selector"], *labels);
        units.extend((0..spec["replicas"].as_u64().unwrap()).map(|index| pod(set, index)));
    }
    let mut site = Site::new(units.iter().map(|unit| unit.host.clone()));
    site.make_credentials();
    site.start(&units);
    let etcd = site.address("prod-etcd-0.prod-etcd.data.svc.cluster.local");
    assert_serves_securely(&site.servers(&units), &format!("{etcd}:2379"), site.folder());
}

/// A role on one of three machines, with its file edited as the file itself says.
fn systemd_unit(role: &str, machine: u32) -> Unit {
    let read = |name: &str| std::fs::read_to_string(repository("deploy/systemd").join(name)).unwrap();
    let settings = read(&format!("{role}.env"));
    let (own, shared) = settings.split_once("\n\n").unwrap();
    let settings = format!("{}\n{shared}", own.replace('1', &machine.to_string()));
    let env = settings.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    let command = if role == "etcd" {
        role.to_owned()
    } else {
        let service = read(&format!("metasrv-{role}.service"));
        assert!(service.contains(&format!("\nEnvironmentFile=/etc/metasrv/{role}.env\n")));
        service.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap().to_owned()
    };
    Unit {
        host: format!("host{machine}.example.com"),
        command: command.split(' ').map(String::from).collect(),
        env: env.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
        mounts: vec![("/etc/metasrv".into(), String::new()), ("/var/lib".into(), format!("machine{machine}"))],
        ..Unit::default()
    }
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn the_systemd_units_describe_a_secure_cluster() {
    let roles = |machine| ["etcd", "server", "datanode"].map(|role| systemd_unit(role, machine));
    let units: Vec<_> = (1..=3).flat_map(roles).collect();
    let mut site = Site::new(units.iter().map(|unit| unit.host.clone()));
    site.make_credentials();
    site.start(&units);
    assert_serves_securely(&site.servers(&units), &format!("{}:2379", site.address(&units[0].host)), site.folder());
}

/// Lets the script stop its processes even if the test fails.
struct Script(Process);

impl Drop for Script {
    fn drop(&mut self) {
        self.0.terminate();
    }
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn the_local_script_runs_a_secure_cluster_and_leaves_no_process() {
    let site = Site::new(["local".to_owned()]);
    let (address, folder) = (site.address("local"), site.folder().join("my cluster"));
    let (mut command, etcd) = (Command::new(repository("deploy/local")), etcd_program());
    command.arg(&folder).arg(&address).env("METASRV", env!("CARGO_BIN_EXE_metasrv")).env("ETCD", etcd.get_program());
    command.envs(etcd.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let log = site.folder().join("local.log");
    let mut script = Script(Process::spawn(command, &log));
    script.0.wait_until(|| std::fs::read_to_string(&log).unwrap().contains("The cluster is ready"));
    assert_serves_securely(&format!("{address}:3011"), &format!("{address}:2371"), &folder.join("credentials"));
    let mut client = Command::new("bash");
    client.args(["-c", "source client.env && \"$0\" verify", env!("CARGO_BIN_EXE_metasrv")]).current_dir(&folder);
    Outcome::of(client).expect(0);

    let pids =
        ["etcd1", "server2", "datanode3"].map(|name| std::fs::read_to_string(folder.join(format!("{name}.pid"))));
    assert!(script.0.terminate().success());
    assert!(pids.into_iter().all(|pid| !Path::new("/proc").join(pid.unwrap().trim()).exists()));
}

#[test]
#[ignore = "needs openssl: run scripts/test"]
fn credentials_are_kept_unless_they_are_renewed() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags: &[&str], host: &str| {
        let mut command = Command::new(repository("deploy/credentials"));
        command.args(flags).arg(folder.path()).arg(host);
        Outcome::of(command)
    };
    let files = ["admin/token", "server/auth", "server/ca.crt", "server/tls.key", "server/tls.crt"];
    let read = || files.map(|name| std::fs::read(folder.path().join(name)).unwrap());
    run(&[], "db:2379").expect(2).says("without a port");
    run(&[], "*.etcd.example.com").expect(0);
    let first = read();
    run(&[], "::1").expect(0);
    assert_eq!(read(), first);
    run(&["--renew"], "::1").expect(0);
    assert!(read()[..4] == first[..4] && read()[4] != first[4]);
    std::fs::rename(folder.path().join("authority"), folder.path().join("away")).unwrap();
    run(&[], "::1").expect(1).says("without its authority");
    assert_eq!(read()[..4], first[..4]);

    // A role that is new to the folder joins the list, and one that was struck from it does not return.
    std::fs::rename(folder.path().join("away"), folder.path().join("authority")).unwrap();
    std::fs::remove_dir_all(folder.path().join("prometheus")).unwrap();
    std::fs::write(folder.path().join("server/auth"), "# emptied").unwrap();
    run(&[], "::1").expect(0);
    let auth = String::from_utf8(read()[1].clone()).unwrap();
    assert!(auth.starts_with("# emptied\nprometheus metrics sha256:") && auth.lines().count() == 2, "{auth}");
}

#[test]
#[ignore = "needs git, and a build with etcd: run scripts/test"]
fn the_tarball_works_outside_the_checkout() {
    let folder = tempfile::tempdir().unwrap();
    let mut package = Command::new(repository("scripts/package"));
    package.args(["--binary", env!("CARGO_BIN_EXE_metasrv"), "--out", "dist"]).current_dir(folder.path());
    // The script fails unless the demo runs from the unpacked tarball.
    let tarball = Outcome::of(package).expect(0).stdout;
    let mut list = Command::new("tar");
    list.arg("tf").arg(tarball.trim());
    let listed = Outcome::of(list).expect(0);
    let wanted = ["/bin/metasrv\n", "/completions/metasrv\n", "/_metasrv\n", "/LICENSE\n", "/deploy/local\n"];
    wanted.into_iter().fold(listed, Outcome::prints);
}
