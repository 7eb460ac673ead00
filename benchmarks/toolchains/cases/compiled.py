"""Rust, Go, Java and C."""

from benchmarks.toolchains.case import Case

JAVA = {
    "src/main/java/App.java": "public class App { public static void main(String[] words) {"
    " System.out.println(greet.Greet.word()); } }\n",
    "src/test/java/AppTest.java": "public class AppTest { @org.junit.Test public void runs() throws Exception {"
    ' App.main(null); java.io.File.createTempFile("app", null).delete(); } }\n',
    ".gitignore": "target\nbuild\n.gradle\n",
}
POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>test</groupId><artifactId>app</artifactId><version>1.0</version>
<properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>
<dependencies>
  <dependency><groupId>test</groupId><artifactId>greet</artifactId><version>1.0</version></dependency>
  <dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version><scope>test</scope></dependency>
</dependencies></project>
"""
MAVEN_MIRROR = "<mirror><id>ours</id><mirrorOf>*</mirrorOf><url><URL>/maven</url></mirror>"
GRADLE_BUILD = """plugins { id 'application' }
application { mainClass = 'App' }
dependencies { implementation 'test:greet:1.0'; testImplementation 'junit:junit:4.x' }
"""
GRADLE_MIRROR = "allprojects { repositories { maven { url = '<URL>/maven'; allowInsecureProtocol = true } } }\n"
CMAKE = """cmake_minimum_required(VERSION 3.20)
project(app C)
find_package(greet REQUIRED)
add_executable(app main.c)
target_link_libraries(app greet)
install(TARGETS app)
enable_testing()
add_test(NAME runs COMMAND app)
"""

CASES = {
    "cargo": Case(
        installs=("rust",),
        home={
            ".cargo/config.toml": '[source.crates-io]\nreplace-with = "ours"\n'
            '[registries.ours]\nindex = "sparse+<URL>/crates/"\n[build]\nincremental = false\n'
        },
        project={
            "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\ngreet = "1"\n',
            "src/main.rs": 'fn main() { println!("{}", greet::WORD) }\n#[test]\nfn runs() { main() }\n',
            ".gitignore": "target\n",
        },
        variables={"NO_PROXY": "127.0.0.1"},  # Cargo would take HTTPS_PROXY for plain HTTP too
        steps=[
            "cargo run > out.txt",
            "cargo test --offline",
            "cargo fmt && cargo clippy",
            "cargo install --debug --path . && ~/.cargo/bin/app >> out.txt",
        ],
        after="target/debug/app",
        unstable=("target/.rustc_info.json", "target/*/.fingerprint/*/dep-*"),
    ),
    "go": Case(
        installs=("go",),
        home={".config/go/env": "GOPROXY=<URL>/go\nGOSUMDB=off\nGOTOOLCHAIN=local\n"},
        project={
            "go.mod": "module app\n\ngo 1.21\n",
            "main.go": 'package main\nimport "example.test/greet"\nfunc main() { println(greet.Word) }\n',
            "main_test.go": 'package main\nimport "testing"\nfunc TestRuns(t *testing.T) { t.TempDir(); main() }\n',
        },
        steps=[
            "go mod tidy",
            "go build -o app . && go test ./...",
            "go build -o ${TMPDIR:-~/.cache}/hi . && ${TMPDIR:-~/.cache}/hi 2> out.txt",
            "$(go env GOROOT)/bin/gofmt -w .",
            "go install . && ~/go/bin/app 2>> out.txt",
        ],
        after="./app",
    ),
    "maven": Case(
        installs=("maven",),
        home={".m2/settings.xml": f"<settings><mirrors>{MAVEN_MIRROR}</mirrors></settings>\n"},
        project=JAVA | {"pom.xml": POM},
        # Java takes the home from the system's list of users, and not from HOME.
        variables={"MAVEN_OPTS": "-Duser.home=<HOME> -XX:TieredStopAtLevel=1"},
        steps=[
            "mvn --batch-mode --quiet install",
            "java -cp ~/.m2/repository/test/app/1.0/app-1.0.jar:$HOME/.m2/repository/test/greet/1.0/greet-1.0.jar App"
            " > out.txt",
        ],
        unstable=("target/*.jar", "target/surefire-reports/*", "target/maven-archiver/*"),
    ),
    "gradle": Case(
        installs=("gradle",),
        home={
            ".gradle/init.d/mirror.gradle": GRADLE_MIRROR,
            ".gradle/gradle.properties": "org.gradle.jvmargs=-Duser.home=<HOME> -XX:TieredStopAtLevel=1\n"
            "org.gradle.daemon.idletimeout=30000\n",
        },
        project=JAVA | {"build.gradle": GRADLE_BUILD, "settings.gradle": "rootProject.name = 'app'\n"},
        variables={"GRADLE_USER_HOME": "<HOME>/.gradle", "GRADLE_OPTS": "-Duser.home=<HOME>"},
        steps=["gradle test installDist", "gradle --quiet --offline run > out.txt", "gradle --stop"],
        after="build/install/app/bin/app",
        finish="gradle --stop",
        unstable=("build/test-results/*", "build/reports/*", "build/tmp/*"),
        ignored=(".gradle/*",),
    ),
    "cmake": Case(
        installs=("cmake",),
        home={
            ".local/include/greet.h": '#define WORD "hello"\n',
            ".local/lib/cmake/greet/greet-config.cmake": "add_library(greet INTERFACE IMPORTED)\n"
            "target_include_directories(greet INTERFACE <HOME>/.local/include)\n",
        },
        project={
            "CMakeLists.txt": CMAKE,
            "main.c": "#include <stdio.h>\n#include <greet.h>\nint main(void) { puts(WORD); }\n",
            ".gitignore": "build\n",
        },
        variables={"CMAKE_PREFIX_PATH": "<HOME>/.local", "CMAKE_C_COMPILER_LAUNCHER": "ccache"},
        steps=[
            "cmake -S . -B build",
            "cmake --build build --parallel $(nproc) && ctest --test-dir build",
            "cmake --install build --prefix ~/.local && ~/.local/bin/app > out.txt",
        ],
        after="cmake --build build && build/app",
        unstable=("build/Testing/*", "build/CMakeFiles/CMake*.log", "build/CMakeFiles/*.yaml"),
    ),
}
